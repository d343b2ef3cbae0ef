import torch

from harness.run.options import rank_layout
from harness.runtime.ranks import Ranks


def test_the_spread_of_ranks_over_hosts_is_a_numeric_only_on_gpus(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert rank_layout(Ranks(0, 4), torch.device("cuda")) == {"ranks on a host": 2}
    assert rank_layout(Ranks(0, 4), torch.device("cpu")) == rank_layout(Ranks(), torch.device("cuda")) == {}
