"""One process reads the fixture of format 2, which three ranks wrote."""

import dataclasses
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from harness.checkpoint import manifest
from harness.checkpoint.reader import CheckpointReader
from harness.runtime.errors import RunError

from support import ROOT, assert_equal_tensors, checkpoints, flip_bit, harness, kept, seams, whole_tensors

WEIGHT = "model/1.weight"  # of seven rows, which the ranks hold as three, three and one


@pytest.fixture
def newest():
    shutil.copytree(ROOT / "tests/fixtures/format-2", "run")
    return checkpoints("run")[-1]


def test_any_rows_come_from_just_the_files_that_hold_them(newest):
    expected = whole_tensors("run")
    saved = manifest.read(newest)
    assert_equal_tensors({name: CheckpointReader.at(newest, saved).read(name) for name in saved.tensors}, expected)
    for start, stop, ranks in [(0, 3, [0]), (2, 4, [0, 1]), (4, 7, [1, 2]), (7, 7, [])]:
        opened = []
        reader = CheckpointReader.at(newest, saved, lambda name, opened=opened: opened.append(name) or newest / name)
        reader.fill_rows(WEIGHT, start, rows := torch.empty(stop - start, 3, dtype=torch.float64))
        assert torch.equal(rows, expected[WEIGHT][start:stop].double())
        assert opened == list(map(manifest.shard_file, ranks))


def test_a_rank_of_a_fork_verifies_the_files_that_it_reads(newest):
    flip_bit(newest / manifest.shard_file(2), -1)
    reader = CheckpointReader.at(newest, manifest.read(newest), verifying=True)
    reader.fill_rows(WEIGHT, 0, torch.empty(6, 3))
    with pytest.raises(RunError, match=r"shard-00002\.safetensors does not match"):
        reader.read(WEIGHT)


@pytest.mark.parametrize(
    ("rows", "reason"), [([[0, 0, 3], [2, 6, 7]], "lack row 3"), ([[0, 0, 3], [5, 3, 7]], "no checksum of shard-00005")]
)
def test_a_sealed_manifest_whose_shards_leave_a_gap_is_damage(newest, rows, reason):
    edited = dataclasses.replace(manifest.read(newest), shards=[{"rows": rows, "tensors": [WEIGHT]}])
    (newest / manifest.NAME).write_bytes(manifest.encode(edited))
    with pytest.raises(manifest.Damaged, match=reason):
        manifest.read(newest)


@pytest.mark.parametrize("bit", range(8))
def test_a_flipped_bit_in_the_number_of_the_format_is_damage(newest, bit):
    flip_bit(newest / manifest.NAME, (newest / manifest.NAME).read_bytes().index(b"2"), bit)
    with pytest.raises(manifest.Damaged):
        manifest.read(newest)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torchs_own_reader_loads_the_shards(newest):
    import torch.distributed.checkpoint as dcp

    expected = whole_tensors("run")
    loaded = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    dcp.load(loaded, storage_reader=dcp.HuggingFaceStorageReader(str(newest)), no_dist=True)
    assert_equal_tensors(loaded, expected)


def test_exports_hold_the_whole_tensors(newest):
    expected = whole_tensors("run")
    weights = {name.removeprefix("model/"): tensor for name, tensor in expected.items() if name.startswith("model/")}
    harness("export", "run", "-o", "out/weights.safetensors")
    assert_equal_tensors(safetensors.torch.load_file("out/weights.safetensors"), weights)
    harness("export", "run", "-o", "out/all.pt")
    exported = torch.load("out/all.pt")
    assert_equal_tensors(exported["model_state_dict"], weights)
    moment = exported["optimizer_state_dict"]["state"][0]["exp_avg"]
    assert torch.equal(moment, expected["optimizer/state/model.1.weight/exp_avg"])
    assert Path("out/all.pt").stat().st_size < 20_000 and len(list(Path("out").iterdir())) == 2


def test_the_run_checks_and_resumes_in_one_process_from_before_a_damaged_shard(newest):
    harness("check", "run")
    flip_bit(newest / manifest.shard_file(1), -1)
    assert "shard-00001.safetensors does not match" in harness("check", "run", status=1).text
    assert "Using step 5 instead" in harness("train", "resume=run").text
    assert seams("run") == ["close"] and kept("run")[-1] == 12
    assert [manifest.read(path).format for path in checkpoints("run")[-3:]] == [2, 1, 1]


def test_a_sharded_state_equals_the_same_state_unsharded(newest):
    harness("train", "fork=run", "run.dir=fork", "trainer.stop_at=7")
    assert manifest.read(checkpoints("fork")[-1]).format == 1
    assert harness("check", "run", "--against", "fork", "--json").json["against"]["states"] == [7]
