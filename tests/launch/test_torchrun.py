"""Several ranks, started by the real torchrun on loopback."""

import os
import signal
from pathlib import Path

import pytest
import safetensors.torch

from support import (
    DICTS,
    TINY,
    Command,
    assert_same,
    checkpoints,
    column,
    harness,
    kept,
    manifest,
    meeting,
    only_run,
    python,
    rows,
    seams,
    status,
    tiny,
    torchrun_words,
    waiting_process,
)

pytestmark = pytest.mark.slow

RECIPE = (*DICTS, "optimizer=adam", "trainer.ema=0.9", "trainer.clip_norm=1", "trainer.micro_batches=2")
STEADY = (*DICTS, "optimizer=adam", "+model.dropout=0", "+model.norm=false", "data.batch_size=13")


def torchrun(ranks, *overrides, **options):
    return harness("train", *TINY, *overrides, ranks=ranks, **options).text


def torchrun_in_new_interpreters(ranks, *overrides, agent=(), **options):
    return python(*torchrun_words(ranks, *TINY, *overrides, agent=agent), **options)


@pytest.mark.parametrize(
    ("strategy", "ranks", "launch"),
    [
        ("ddp", 2, torchrun_in_new_interpreters),  # as users run it: each rank has its own hash seed, and a full exit
        ("ddp", 3, torchrun),
        ("fsdp", 2, torchrun),
        pytest.param("fsdp", 3, torchrun, marks=pytest.mark.long),
    ],
)
def test_torchrun_brings_a_killed_rank_back_bit_for_bit(strategy, ranks, launch):
    options = (f"strategy={strategy}", *RECIPE, "checkpoint.keep_best=0", "resume=auto")
    text = torchrun(ranks, *options, "run.dir=straight")
    assert text.count("from step 0") == text.count("Finished at step 21") == 1
    launch(ranks, *options, agent=["--max-restarts=1"], FAULTS="kill@25", FAULTY_RANK="1")
    assert_same(only_run(), "straight")
    assert seams(only_run()) == ["exact"]
    assert column(only_run(), "val/index") == [9.0] * 3  # each of 19 samples once
    shards = list(checkpoints(only_run())[-1].glob("shard-*.safetensors"))
    assert (manifest(only_run())["format"], len(shards)) == ((2, ranks) if strategy == "fsdp" else (1, 0))
    if strategy == "fsdp":
        assert all(len(safetensors.torch.load_file(path)["model/body.0.weight"]) == 6 // ranks for path in shards)


@pytest.mark.parametrize("strategies", [("ddp", "fsdp"), ("fsdp", "ddp")], ids=str)
def test_two_ranks_then_one_then_three_see_the_same_batches(strategies, straight):
    options = (*STEADY, "run.dir=run", "resume=auto")
    torchrun(2, f"strategy={strategies[0]}", *options, "trainer.stop_at=4")
    tiny("run", *STEADY, FAULTS="bug@9", status=1)
    assert "ranks 1 -> 3" in torchrun(3, f"strategy={strategies[1]}", *options)
    assert seams("run") == ["close", "close"]
    # The last batch of an epoch has two samples, so one rank of three has none.
    for key in ("train/order", "train/loss"):
        assert column("run", key) == pytest.approx(column(straight(*STEADY), key), rel=1e-3)
    harness("check", "run"), harness("export", "run", "-o", "weights.pt")


def test_fsdp_restores_the_rate_the_moments_and_the_step_counts():
    plateau = ("scheduler=plateau", "scheduler.patience=0", "scheduler.threshold=0.99", "scheduler.factor=0.5")
    options = ("strategy=fsdp", "optimizer=adam", "optimizer.lr=0.2", *plateau, "scheduler.every_steps=2")
    torchrun(2, *options, "run.dir=run", "trainer.stop_at=4")
    saved = manifest("run")
    assert saved["state"]["optimizer"]["param_groups"][0]["lr"] == 0.1
    torchrun(3, "fork=run", *options, "run.dir=fork", "trainer.stop_at=4")
    assert manifest("fork")["tensors"] == saved["tensors"] and manifest("fork")["state"] == saved["state"]
    torchrun(2, *options, "run.dir=run", "resume=true", "trainer.stop_at=5")
    assert column("run", "train/lr")[-2:] == [0.2, 0.1] and seams("run") == ["exact"]


def test_two_agents_as_two_nodes_share_one_folder_and_stop_together():
    def nodes(**environment):
        train, shared = ("train", *TINY, "strategy=ddp", "resume=auto"), (*meeting(), "--nnodes=2")
        return [Command(*train, ranks=1, agent=[*shared, f"--node-rank={node}"], **environment) for node in (0, 1)]

    agents = nodes(FAULTS="wait@9", FAULTY_RANK="1")
    os.kill(waiting_process(), signal.SIGTERM)
    Path("go").touch()
    assert all(agent.wait() for agent in agents)
    assert kept(only_run())[-1] == len(rows(only_run())) == 9 and status(only_run())["state"] == "stopped"
    assert [agent.wait() for agent in nodes()] == [0, 0]
    text = torchrun(2, "strategy=ddp", "run.dir=straight", agent=["--max-restarts=1"])
    assert text.count("each time they would start anew. Add resume=auto") == 1
    assert_same(only_run(), "straight")


def test_a_hung_rank_is_ended_so_that_torchrun_can_restart_it():
    options = ("strategy=ddp", "resume=auto", "recovery.hang_seconds=5")
    assert "has hung" in torchrun(2, *options, agent=["--max-restarts=1"], FAULTS="hang@13", FAULTY_RANK="1")
    assert seams(only_run()) == ["exact"]


def test_divergence_stops_every_rank():
    options = ("strategy=fsdp", "model._target_=mine.Diverging", "+model.where=weight", "run.dir=run")
    assert "are not finite: model/spare" in torchrun(2, *options, status=1)
    assert kept("run")[-1] < 13
