from accelerators import needs_sim
from support import (
    TINY,
    installed,
    python,
)


@needs_sim
def test_an_out_of_tree_backend_is_found_by_its_entry_point():
    path = installed("sim_backend", "1", "[torch.backends]\nsim = sim_device:install\n")
    assert "on sim:0, from step 0" in python("-m", "harness", "train", *TINY, "device=sim", PYTHONPATH=path)
