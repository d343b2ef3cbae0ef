"""Several ranks save and restore their own shards."""

import pytest
import torch

from support import (
    PROJECT,
    TINY,
    assert_equal_tensors,
    assert_same_training,
    checkpoints,
    flip_bit,
    harness,
    kept,
    manifest,
    seams,
    whole_tensors,
)

pytestmark = pytest.mark.slow

SHARDED = ("train", *TINY, "strategy=fsdp", "run.dir=run", "resume=auto", "checkpoint.keep_best=0")


def test_one_ranks_full_disk_and_damaged_shard_reach_all_ranks():
    full_disk = {"plant": [("faults.full_disk_for", "5")], "FAULTY_RANK": "1"}
    text = harness(*SHARDED, "trainer.stop_at=7", "checkpoint.keep_last=9", ranks=2, **full_disk).text
    assert "Could not save step 5" in text and "On rank 1: [Errno 28]" in text and "Make room there" in text
    assert 5 not in kept("run") and kept("run")[-1] == 7 and not list(checkpoints("run")[0].parent.glob(".*"))
    before = manifest("run")
    flip_bit(checkpoints("run")[-1] / "shard-00001.safetensors", -1)
    text = harness(*SHARDED, "trainer.stop_at=7", ranks=2).text
    assert "shard-00001.safetensors does not match its checksum" in text and "set aside" in text
    assert seams("run") == ["exact"] and manifest("run")["digest"] == before["digest"]


@pytest.mark.long
def test_a_restore_that_misses_the_rows_of_one_rank_breaks_the_seam():
    harness(*SHARDED, "trainer.stop_at=3", ranks=2)
    text = harness(*SHARDED, "trainer.stop_at=4", ranks=2, plant=[("faults.spoil_rows_of_rank", "1")]).text
    assert "the restored state differs at model/" in text and seams("run") == ["broken"]


@pytest.mark.long
@pytest.mark.parametrize("layout", ["replicas", "columns", "tensor parallel"])
def test_a_script_resumes_exactly_however_it_shards(layout):
    script = PROJECT / "sharded_loop.py"
    for folder, stop in (("straight", 5), ("run", 3), ("run", 5)):
        harness(script, layout, folder, stop, ranks=4)
    assert_same_training("run", "straight")
    assert seams("run") == ["restored"]
    saved = whole_tensors("run")
    assert_equal_tensors({name: saved[name] for name in saved if name.startswith("model/")}, torch.load("run.pt"))
