"""`trainer.cuda_graph` gives the bits of the eager step, or names what a graph cannot repeat."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from harness.training.graphs import python_state

import graphed
from accelerators import REAL, having, write_cifar10
from support import PROJECT, TINY, Command, assert_same, refused, seams, tiny

GRAPH = "trainer.cuda_graph=true"
OWN = (*TINY, "model._target_=graphed.Net")
CARELESS = (*OWN, "optimizer=custom", "optimizer._target_=graphed.Careless", "++optimizer.lr=0.01")
IMAGES = ("data.batch_size=16", "trainer.epochs=3")
WORKLOADS = "harness.evidence.doctor.workloads"


def language_model(name):
    model = ("model=custom", f"model._target_={WORKLOADS}.{name}", "+model.width=64", "task=causal_lm")
    data = ("data=custom", f"data.train._target_={WORKLOADS}.tokens", "+data.train.count=64", "+data.train.length=128")
    return *model, *data, "data.batch_size=8", "trainer.epochs=1", "optimizer=adamw"


EXACT = {
    "own model": OWN,
    "fp16 with clipping and an EMA": (*OWN, "precision=fp16", "trainer.clip_norm=0.5", "trainer.ema=0.9"),
    "micro-batches": (*OWN, "trainer.micro_batches=3", "optimizer=adamw"),
    "a cache": (*OWN, "model._target_=graphed.Caching"),
    "a rate that evaluation changes": (*OWN, "task=custom", "task._target_=graphed.RaisesDropout"),
    "kept gradients": CARELESS,
    "moved parameters": (*CARELESS, "+optimizer.moves=true"),
    "recomputed blocks": (*OWN, "trainer.activation_checkpointing=[body,dropout]"),
    "two objectives": ("experiment=gan", "trainer.epochs=1"),
    "Muon": ("experiment=cifar10_faster", *IMAGES, "data.early_sizes=[20]", "model.whiten_on=20"),
    "ResNet-20": ("experiment=resnet20_cifar10", *IMAGES, "precision=bf16"),
    "attention": (*language_model("Transformer"), "precision=bf16"),
    "compiled": (*OWN, "trainer.compile=true", "data.drop_last=true"),
    # Its `amax` has a gradient of NaN unless the compiled kernels round as the eager ones do.
    "compiled in bf16": ("experiment=cifar10_fast", *IMAGES, "model.widths=[32]", "trainer.compile=true"),
}
REFUSED = {
    "Counting": r"The step changes model\.schedule\.step in Python",
    "Drawing": r"The step draws from NumPy's generator.* Python's random",
    "Global": r"the step gave other bits than without one",
    "Waiting": r"could not be captured at .*graphed\.py:\d+",  # last, since it spoils the process's generator
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folder in which one process on the GPU has trained every case."""
    commands = {}
    for name, recipe in EXACT.items():
        commands[f"{name} eager"] = ("train", *recipe, "device=cuda")
        commands[name] = ("train", *recipe, "device=cuda", GRAPH)
    for name in ("Diverging", *REFUSED):
        commands[name] = ("train", *OWN, f"model._target_=graphed.{name}", "device=cuda", GRAPH)
    folder = tmp_path_factory.mktemp("graphs")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_cifar10(each=16)
        Path("commands.json").write_text(json.dumps(commands))
        Command(PROJECT / "in_one_process.py", "commands.json", **having("cuda")).ends()
    return folder


def outcome(folder, name):
    return {**json.loads((folder / f"{name}.json").read_text()), "text": (folder / f"{name}.txt").read_text()}


def on_cuda(test):
    for mark in (*REAL[0].marks, pytest.mark.device):
        test = mark(test)
    return test


@on_cuda
def test_a_graph_gives_the_bits_of_the_eager_step_or_names_the_cause(trained):
    """This is one test, so that one worker trains the cases."""
    for name in EXACT:
        ended = outcome(trained, name)
        assert ended["status"] == 0, ended["text"]
        assert ended["replays"] >= 5 or name == "moved parameters", name
        assert_same(trained / name, trained / f"{name} eager")
    for name, cause in REFUSED.items():
        ended = outcome(trained, name)
        assert ended["status"] == 2 and re.search(cause, ended["text"]), ended["text"]
        assert "trainer.cuda_graph=false" in ended["text"]
    assert re.search("At step 13, .* not finite is that of model.body.0", outcome(trained, "Diverging")["text"])


@on_cuda
def test_cudnns_dropout_between_lstm_layers_is_refused():
    text = refused("train", *language_model("Lstm"), "device=cuda", GRAPH, **having("cuda"))
    assert "trainer.cuda_graph=false" in text


@on_cuda
def test_a_killed_run_with_a_graph_ends_as_the_eager_one():
    recipe = ("model._target_=graphed.Net", "device=cuda", "data.train._target_=graphed.DiesOnce")
    recipe += ("checkpoint.every_seconds=null", "checkpoint.keep_best=0")
    tiny("straight", *recipe, **having("cuda"))
    assert "SIGKILL" in tiny("run", *recipe, GRAPH, **having("cuda")).text
    assert_same("run", "straight")
    assert seams("run") == ["exact"]


def test_another_device_is_refused_and_the_remedy_works():
    assert "Add trainer.cuda_graph=false" in refused("train", *TINY, "run.dir=run", GRAPH)
    tiny("run", GRAPH, "trainer.cuda_graph=false")


@pytest.mark.parametrize("other", ["strategy=ddp", "strategy=fsdp", "trainer.virtual_ranks=2"])
def test_several_ranks_are_refused(other):
    assert f"cannot be combined with {other.removesuffix('=2')}" in refused("train", *TINY, GRAPH, other)


@pytest.mark.parametrize(
    ("change", "path"),
    [
        (lambda model: setattr(model.dropout, "p", 0.3), "model.dropout.p"),
        (lambda model: setattr(model.schedule, "step", 1), "model.schedule.step"),
        (lambda model: model.head.eval(), "model.head.training"),
        (lambda model: model.calls.add_(1), "model.calls"),
        (lambda model: model.history.append(None), "model.history"),
        (lambda model: model.generator.random(), "model.generator"),
        (lambda model: setattr(model, "new", 0), "model.new"),
    ],
)
def test_a_change_in_python_is_found_by_its_path(change, path):
    model = graphed.Counting()
    model.history, model.generator, model.limit = [], np.random.default_rng(0), float("nan")
    model.schedule.owner = model
    before = python_state.of_members({"model": model})
    change(model)
    assert python_state.changed(before, python_state.of_members({"model": model})) == [path]


def test_a_draw_from_each_global_generator_is_found():
    for draw in (lambda: torch.rand(()), np.random.rand, graphed.random.random):
        before = python_state.of_global_generators()
        draw()
        assert len(python_state.changed(before, python_state.of_global_generators())) == 1
