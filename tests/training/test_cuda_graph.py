"""`trainer.cuda_graph` gives the bits of the eager step, or names what a graph cannot repeat."""

import collections
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from harness.training.graphs import python_state

import graphed
from accelerators import REAL, having, write_cifar10
from support import PROJECT, TINY, Command, assert_same, harness, refused, seams, tiny

GRAPH = "trainer.cuda_graph=true"
WORKLOADS = "harness.evidence.doctor.workloads"
SPLITS = ("train", "val")
OWN = (*TINY, "model._target_=graphed.Net")
CARELESS = (*OWN, "optimizer=custom", "optimizer._target_=graphed.Careless", "++optimizer.lr=0.01")
KEYED = ("task=custom", "task._target_=graphed.ByKey", *(f"data.{name}._target_=graphed.Keyed" for name in SPLITS))
MASKS = (f"data.train._target_={WORKLOADS}.Masks", "+data.train.size=8", "data.val=null")
# With class weights and label smoothing, PyTorch's own cross-entropy waits for the device.
WEIGHTED = ("task=custom", "task._target_=refused_layers.Segment")
WEIGHTED += tuple(f"data.{name}._target_=refused_layers.Masks" for name in SPLITS)
IMAGES = ("data.batch_size=16", "trainer.epochs=3")


def own(name, module="graphed"):
    return *TINY, f"model._target_={module}.{name}"


def language_model(name):
    model = ("model=custom", f"model._target_={WORKLOADS}.{name}", "+model.width=64", "task=causal_lm")
    data = ("data=custom", f"data.train._target_={WORKLOADS}.tokens", "+data.train.count=64", "+data.train.length=128")
    return *model, *data, "data.batch_size=8", "trainer.epochs=1", "optimizer=adamw"


EXACT = {
    "own model": OWN,
    "fp16 with clipping and an EMA": (*OWN, "precision=fp16", "trainer.clip_norm=0.5", "trainer.ema=0.9"),
    "micro-batches": (*OWN, "trainer.micro_batches=3", "optimizer=adamw"),
    "a cache": own("Caching"),
    "a rate that evaluation changes": (*OWN, "task=custom", "task._target_=graphed.RaisesDropout"),
    "kept gradients": CARELESS,
    "keys that vary": (*OWN, *KEYED, "data.collate_fn=graphed.under_either_key"),
    "segmentation": (*own("Segmenter", WORKLOADS), *MASKS, "task=classify"),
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
    "a counter": (own("Counting"), r"Each step changes model\.schedule\.step in Python"),
    "moved parameters": ((*CARELESS, "+optimizer.moves=true"), r"Each step changes the parameters' memory"),
    "draws": (own("Drawing"), r"The step draws from NumPy's generator.* Python's random"),
    "a closure": (own("Enclosing"), r"the step gave other bits than without one"),
    "a wait": (own("Waiting"), r"cannot be captured at .*graphed\.py:\d+"),
    "a wait outside the capture": (own("Peeking"), r"cannot be captured at .*graphed\.py:\d+"),
    "a wait inside PyTorch": ((*own("Segmenter", "refused_layers"), *WEIGHTED), r"at .*refused_layers\.py:\d+: CUDA"),
    "a changed batch": ((*OWN, "task=custom", "task._target_=graphed.TwoPasses"), r"changes the batch in place"),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folder in which one process on the GPU has trained every case."""
    commands = {}
    for name, recipe in EXACT.items():
        commands[f"{name} eager"] = ("train", *recipe, "device=cuda")
        commands[name] = ("train", *recipe, "device=cuda", GRAPH)
    for name, (recipe, _) in {**REFUSED, "Diverging": (own("Diverging"), "")}.items():
        commands[name] = ("train", *recipe, "device=cuda", GRAPH)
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
        assert ended["replays"] >= 5, name
        assert_same(trained / name, trained / f"{name} eager")
    for name, (_, cause) in REFUSED.items():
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


def test_a_run_with_a_graph_is_evaluated_and_replayed_on_a_machine_without_cuda():
    tiny("run")
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("cuda_graph: false", "cuda_graph: true"))
    assert "cuda_graph: true" in config.read_text()
    assert "val/loss" in harness("eval", "run").text
    assert "identical" in harness("reproduce", "run").text


@on_cuda
def test_a_fallback_to_the_cpu_drops_the_graph():
    recipe = ("model._target_=graphed.Losing", "device=cuda", GRAPH, "recovery.fallback_device=cpu")
    assert "goes on with trainer.cuda_graph=false" in tiny("run", *recipe, **having("cuda")).text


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
        (lambda model: setattr(model.helpers["a"], "step", 1), "model.helpers[0].step"),
        (lambda model: model.recent.append(1), "model.recent"),
        (lambda model: model.head.register_forward_hook(print), "model.head.hooks"),
        (lambda model: setattr(graphed, "PASSES", graphed.PASSES + 1), "graphed.PASSES"),
        (lambda model: setattr(graphed.Schedule, "made", graphed.Schedule.made + 1), "Schedule.made"),
    ],
)
def test_a_change_in_python_is_found_by_its_path(change, path):
    model = graphed.Counting()
    model.history, model.generator, model.limit = [], np.random.default_rng(0), float("nan")
    model.schedule.owner, model.helpers, model.recent = model, {"a": graphed.Schedule()}, collections.deque([0], 1)
    before = python_state.of_members({"model": model})
    change(model)
    assert python_state.changed(before, python_state.of_members({"model": model})) == [path]


def test_a_draw_from_each_global_generator_is_found():
    for draw in (lambda: torch.rand(()), np.random.rand, graphed.random.random):
        before = python_state.of_global_generators()
        draw()
        assert len(python_state.changed(before, python_state.of_global_generators())) == 1
