"""One resume under the real torch.compile, with Inductor and a C++ compiler, that is small enough for CI."""

from pathlib import Path

import pytest

from support import assert_same, harness, manifest, seams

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
