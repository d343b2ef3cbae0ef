"""Resumes under the real torch.compile. One with Inductor and a C++ compiler is small enough for CI."""

from pathlib import Path

import pytest

from accelerators import write_cifar10
from support import assert_same, column, harness, manifest, python, seams

pytestmark = pytest.mark.slow

# Every batch has one shape and nothing is evaluated, so there is one graph to compile.
RECIPE = ("train", "device=cpu", "trainer.compile=true", "model.hidden=[8]", "model.dropout=0.1", "data.samples=64")
RECIPE += ("data.batch_size=8", "trainer.max_steps=12", "checkpoint.every_steps=5")

SETTINGS = {
    # Each process traces the model and generates its kernels anew, as on another machine. Only the C++ compiler's
    # output for equal source is shared.
    "fx_graph_cache": False,
    # These skip work that pays off only for large models.
    "compile_threads": 1,
    "cpp_cache_precompile_headers": False,
    # Every compiler handles AVX2, so the trial compile of each instruction set can go.
    "cpp.simdlen": 256,
    "cpp.vec_isa_ok": True,
}


def test_a_compiled_run_that_is_killed_resumes_bit_for_bit():
    cache = Path("inductor").absolute()
    plant = [("forking.configure_inductor", SETTINGS)]
    harness(*RECIPE, "run.dir=straight", plant=plant, TORCHINDUCTOR_CACHE_DIR=str(cache))
    assert any("cpp_fused" in path.read_text() for path in cache.rglob("*.py"))
    harness(*RECIPE, "run.dir=run", plant=[*plant, ("faults.kill_once_at", 8)], TORCHINDUCTOR_CACHE_DIR=str(cache))
    assert_same("run", "straight")
    assert seams("run") == ["exact"]
    assert not any("_orig_mod" in name for name in manifest("run")["tensors"])


def _many_compilations(model, lengths):
    recipe = ("train", "device=cpu", "trainer.compile=true", "model=custom", f"model._target_=compiled.{model}")
    recipe += ("data=custom", "+data.train._target_=compiled.sequences", f"+data.train.lengths={lengths}")
    return (*recipe, "task=classify", "data.batch_size=1", "trainer.max_steps=12", "checkpoint.every_steps=5")


@pytest.mark.parametrize("kernels", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize(
    ("model", "lengths", "named"), [("Counting", 1, "model.calls"), ("Telling", 12, "Pad the batches")]
)
def test_a_model_that_passes_dynamos_limit_stays_compiled_and_is_told_why(model, lengths, named, kernels):
    recipe = _many_compilations(model, lengths)
    plant = [("forking.configure_inductor", SETTINGS) if kernels else ("compiled.without_kernels",)]
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(Path("inductor").absolute())}
    straight = harness(*recipe, "run.dir=straight", plant=plant, **cache)
    assert straight.text.count("nine times") == 1 and named in straight.text
    harness(*recipe, "run.dir=run", plant=[*plant, ("faults.kill_once_at", 12)], **cache)
    assert_same("run", "straight")
    assert seams("run") == ["exact"]


def test_a_restart_keeps_the_compile_cache_and_a_drill_also_resumes_with_an_empty_one():
    recipe = (*_many_compilations("Telling", 1), "trainer.max_steps=6")
    warm = str(Path("inductor").absolute())
    plant = [("compiled.note_cache",)]
    harness(*recipe, "run.dir=run", plant=[*plant, ("faults.kill_once_at", 3)], TORCHINDUCTOR_CACHE_DIR=warm)
    assert Path("caches").read_text().split() == [warm, warm]

    Path("caches").unlink()
    harness("drill", *recipe[1:], plant=plant, TORCHINDUCTOR_CACHE_DIR=warm, TORCH_COMPILE_DISABLE="1")
    first, *_, last = Path("caches").read_text().split()
    assert first == warm and last.endswith("compile-cache")


WITH_AMAX = """
import sys, torch
from harness.cli import main
from harness.models.airbench import Airbench
Airbench._logits = lambda self, x: self.head(self.blocks(torch.nn.functional.gelu(self.whiten(x))).amax((2, 3))) / 32
sys.exit(main())
"""


@pytest.mark.long
@pytest.mark.parametrize("remedy", [False, True], ids=["airbench", "the remedy for another model"])
def test_a_maximum_has_a_finite_gradient_when_it_is_compiled_in_bf16(remedy):
    write_cifar10(each=8)
    recipe = ("train", "experiment=cifar10_fast", "model.widths=[32]", "data.batch_size=16", "eval.test=false")
    recipe += ("device=cpu", "precision=bf16", "trainer.compile=true", "trainer.max_steps=2")
    environment = {"TORCHINDUCTOR_CACHE_DIR": str(Path("inductor").absolute())}
    if remedy:
        Path("plain.py").write_text(WITH_AMAX)
        assert "EMULATE_PRECISION_CASTS=1" in python("plain.py", *recipe, status=1, **environment)
        python("plain.py", *recipe, "run.dir=run", TORCHINDUCTOR_EMULATE_PRECISION_CASTS="1", **environment)
    else:
        harness(*recipe, "run.dir=run", **environment)
    assert len(column("run")) == 2
