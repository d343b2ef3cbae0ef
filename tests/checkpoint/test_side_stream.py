"""A save from CUDA holds the state of its own step, although the copy to the host runs beside later ones."""

from pathlib import Path

import pytest

from accelerators import REAL, having
from support import TINY, harness, status

pytestmark = [pytest.mark.device, *REAL[0].marks]

OVERWRITING = """
import pathlib, torch, harness
from harness.checkpoint import side_stream, store
from safetensors.torch import load_file

def saved_value(name, share, limit=1.0):
    side_stream.SHARE_OF_FREE_MEMORY = share
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(limit)
    with harness.Run(name, progress=False, every_seconds=None) as run:
        run.track(model=torch.nn.Linear(1, 1), tensors=tensors)
        for _ in run.epochs(1):
            for _ in run.batches([0, 1], 1):
                for tensor in reversed(tensors):  # the last to be copied is the first to be overwritten
                    tensor.fill_(run.step + 1)
                run.log(loss=1.0)
                run.save()
    saved = load_file(store.path_of(pathlib.Path(name, "checkpoints"), 1) / "state.safetensors")
    large = [tensor for key, tensor in saved.items() if key.startswith("tensors")]
    print(name, len(large), {(tensor.min().item(), tensor.max().item()) for tensor in large})

tensors = [torch.zeros(size, 64, 3, 3, device="cuda") for size in (1 << 16, 1 << 16, 1 << 12, 1)]
tensors[1] = tensors[1].contiguous(memory_format=torch.channels_last)
saved_value("duplicated", 0.5)
saved_value("no-room", 0.0)
saved_value("limited", 0.5, 1.6 * sum(tensor.nbytes for tensor in tensors) / torch.cuda.mem_get_info()[1])
"""


def test_a_tensor_that_the_next_step_overwrites_is_saved_as_it_was():
    Path("script.py").write_text(OVERWRITING)
    text = harness("script.py", **having("cuda")).text
    for case in ("duplicated", "no-room", "limited"):
        assert f"{case} 4 {{(1.0, 1.0)}}" in text, text


def test_a_device_side_assert_after_a_save_is_reported_as_the_programs_error():
    recipe = ("device=cuda", "task=custom", "task._target_=graphed.OutOfRange", "run.dir=run")
    text = harness("train", *TINY, "model._target_=graphed.Net", *recipe, **having("cuda"), status=1).text
    (attempt,) = status("run")["attempts"]
    assert "device-side assert triggered" in attempt["ended"] and "SIGABRT" not in text, text
