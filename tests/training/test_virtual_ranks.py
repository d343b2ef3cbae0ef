import signal
import weakref
from pathlib import Path

import pytest
import torch

from harness.runtime.ranks import Ranks
from harness.training.parallel.tree_sum import TreeSum

from support import (
    DICTS,
    TINY,
    Command,
    assert_same,
    column,
    harness,
    meeting,
    refused,
    rows,
    seams,
    status,
    tensors,
    tiny,
    waiting_process,
)

# Dropout, BatchNorm, a counting buffer, clipping, EMA, validation, and a last batch that leaves a part empty.
RECIPE = ("trainer.virtual_ranks=7", "optimizer=adam", "trainer.ema=0.9", "trainer.clip_norm=1")
STREAM = ("trainer.virtual_ranks=4", "data.train._target_=mine.Flow", "data.val._target_=mine.Flow")
STREAM += ("trainer.max_steps=21", "data.shuffle_window=16", "data.collate_fn=mine.noisily", "data.batch_size=12")
STREAM += ("trainer.micro_batches=2", "eval.every_steps=6", "model._target_=mine.Choosy")


def evaluations(run):
    return [{key: value for key, value in row.items() if key.startswith("val")} for row in rows(run)]


def test_it_is_the_same_mathematics_as_the_whole_batch(straight):
    steady = (*DICTS, "+model.dropout=0", "+model.norm=false")
    assert column(straight(*steady, "trainer.virtual_ranks=3")) == pytest.approx(column(straight(*steady)), rel=1e-4)


def test_the_buffers_advance_once_a_step_and_a_kill_costs_no_bit(straight):
    tiny("run", *RECIPE, FAULTS="kill@13")
    assert_same("run", straight(*RECIPE))
    assert tensors("run")["model/calls"] == tensors("run")["model/body.1.num_batches_tracked"] == 21
    assert harness("eval", "run", "--json").json["val/loss"] == column("run", "val/loss")[-1]


def test_memory_grows_with_the_logarithm_of_the_count():
    tree, alive, most = TreeSum(100, Ranks()), weakref.WeakSet(), 0
    for number in range(100):
        alive.add(vector := torch.full((2,), float(number)))
        tree.add(number, vector)
        del vector
        most = max(most, len(alive))
    assert tree.total().tolist() == [4950, 4950] and most == 6


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["strategy=fsdp"], "FSDP in its own"),
        (["data.batch_size=6"], "cannot be split into 7"),
        (["model._target_=torch.nn.SyncBatchNorm", "+model.num_features=3"], "is a SyncBatchNorm"),
    ],
)
def test_what_cannot_hold_is_refused_with_the_reason(overrides, reason):
    assert reason in refused("train", *TINY, *RECIPE, *overrides)


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "counts"), [(RECIPE, (4, 3, 1, 2)), (STREAM, (3, 2))], ids=["indexed", "stream"])
def test_kills_that_change_the_number_of_ranks_change_no_bit(recipe, counts, straight):
    for ranks, step in zip(counts, (7, 13, 18), strict=False):
        if ranks == counts[-1]:
            break
        how = {"ranks": ranks, "FAULTY_RANK": "0", "status": 1} if ranks > 1 else {"status": -signal.SIGKILL}
        tiny("run", *recipe, "recovery.enabled=false", FAULTS=f"kill@{step}", **how)
    assert "Numerics changed" not in harness("train", "resume=run", ranks=counts[-1]).text
    assert_same("run", straight(*recipe))
    assert seams("run") == ["exact"] * (len(counts) - 1) and evaluations("run") == evaluations(straight(*recipe))


@pytest.mark.slow
def test_an_elastic_job_that_loses_a_node_has_an_exact_seam(straight):
    port = meeting()[-1].partition("=")[2]
    agent = ["--nnodes=1:2", "--max-restarts=3", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
    train = ["train", *TINY, *RECIPE, "run.dir=run", "resume=auto"]

    def node(is_host):
        # After the loss, the node that stays waits this many seconds for a last call before it goes on alone.
        options = f"--rdzv-conf=is_host={is_host},last_call_timeout=5,keep_alive_interval=1"
        return Command(*train, ranks=1, agent=[*agent, "--rdzv-id=job", options], FAULTS="wait@13", FAULTY_RANK="1")

    stays, goes = node(is_host=1), node(is_host=0)
    waiting_process()
    goes.end_group()
    Path("go").touch()
    stays.ends()
    assert_same("run", straight(*RECIPE))
    assert seams("run")[-1] == "exact" and status("run")["attempts"][0]["ranks"] == 2
    assert status("run")["attempts"][-1]["ranks"] == 1
