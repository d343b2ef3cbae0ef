"""The protocol, with each writer stopped at the moments that matter. In new interpreters, since obstore cannot fork."""

import json
import shutil
import textwrap

import pytest

from harness.remote import records

from support import ROOT, python

SETTING = """
import io, pathlib, pytest
from harness.remote.mirror_writer import MirrorWriter
from harness.remote.records import Record
from harness.runtime.errors import Superseded

def writer(name):
    (mirror := MirrorWriter(pathlib.Path("store").absolute().as_uri(), name)).read()
    return mirror

def write(mirror, content):
    while not mirror.commit({"file": mirror.upload(io.BytesIO(content), len(content), 2)}):
        pass

def store():
    return {path: path.read_bytes() for path in pathlib.Path("store").rglob("*") if path.is_file()}

def content(name="file"):
    reader = writer("reader")
    assert reader.download(reader.record.files[name], pathlib.Path("fetched"))
    return pathlib.Path("fetched").read_bytes()

assert (old := writer("old")).claim()
write(old, b"first")
"""


def holds(program):
    python("-c", SETTING + textwrap.dedent(program))


def test_parts_that_were_on_their_way_when_a_writer_froze_leave_no_trace():
    holds("""
        parts = old.upload(io.BytesIO(b"late"), 4, 2)
        assert content() == b"first" and (new := writer("new")).claim()
        write(new, b"second"), write(new, b"third")
        before = store()
        old._has_newer_record = lambda: False  # it had looked just before it froze
        parts += old.upload(io.BytesIO(b"later"), 5, 2)
        assert not old._create(Record(old.record.number + 1)) and store() != before
        del old._has_newer_record
        with pytest.raises(Superseded):
            old.commit({"file": parts})
        assert store() == before and content() == b"third"
    """)


def test_a_claim_on_a_number_that_was_pruned_meanwhile_counts_for_nothing():
    holds("""
        slow = writer("slow")
        write(old, b"second"), write(old, b"third")
        assert not slow.claim()
        write(old, b"fourth")
        assert content() == b"fourth"
    """)


def test_a_record_whose_answer_was_lost_is_still_its_writers():
    holds("""
        before = old.record
        write(old, b"second")
        old.record = before
        write(old, b"third")
        assert content() == b"third"
    """)


def test_a_writer_is_fenced_out_although_the_claim_that_did_it_is_gone():
    holds("""
        assert (new := writer("new")).claim()
        pathlib.Path(f"store/records/{new.record.number:010}.json").unlink()
        with pytest.raises(Superseded):
            write(old, b"late")
        write(new, b"second")
        assert content() == b"second"
    """)


def test_a_part_that_is_sent_again_mends_every_file_that_shares_it():
    holds("""
        parts = old.record.files["file"]
        assert old.commit({"file": parts, "twin": parts})
        pathlib.Path("store/parts", parts[0]).write_bytes(b"xx")
        old.look_over()
        assert old.commit({"file": old.upload(io.BytesIO(b"first"), 5, 2), "twin": parts})
        assert content() == content("twin") == b"first"
    """)


def test_nothing_is_deleted_for_a_part_that_vanished_between_its_upload_and_its_record():
    holds("""
        parts = old.upload(io.BytesIO(b"second"), 6, 2)
        pathlib.Path("store/parts", parts[0]).unlink()
        assert not old.commit({"file": parts}) and content() == b"first"
        write(old, b"second")
        assert content() == b"second"
    """)


PART = "0000000002-" + "0" * 32
BEST = {"monitor": "val/loss", "mode": "min", "value": 0.5, "step": 5}
SUMMARY = {"seal": "0" * 32, "frozen": [], "scores": {"val/loss": 0.5}, "best": BEST}
FIELDS = {"number": 2, "writer": "a", "claim": 1, "time": 1.5, "files": {"a/b": [PART]}, "checkpoints": {"5": SUMMARY}}


def test_no_changed_bit_and_no_cut_passes_for_another_record():
    content = records.encode(record := records.Record(**FIELDS))
    assert records.decode(content, 2) == record and records.decode(content, 3) is None
    for position in range(len(content)):
        assert records.decode(content[:position], 2) is None
        for bit in range(8):
            changed = content[:position] + bytes([content[position] ^ 1 << bit]) + content[position + 1 :]
            assert records.decode(changed, 2) in (None, record) and not records.is_of_later_format(changed)


@pytest.mark.parametrize(
    "change",
    [
        {"claim": "1"},
        {"time": None},
        {"files": []},
        {"files": {"a": ["../../secret"]}},
        *({"files": {path: [PART]}} for path in ("../a", "/a", "a/../../b", "C:/a", "a\\..\\b", ".lock")),
        {"checkpoints": {"five": SUMMARY}},
        {"checkpoints": {"5": {"seal": None}}},
        {"checkpoints": {"5": {**SUMMARY, "scores": {"val/loss": "low"}}}},
        {"checkpoints": {"5": {**SUMMARY, "best": {**BEST, "value": "low"}}}},
    ],
    ids=str,
)
def test_a_record_without_a_checksum_is_read_only_if_every_value_is_right(change):
    assert records.decode(json.dumps({"format": 1, **FIELDS}).encode(), 2) == records.Record(**FIELDS)
    assert records.decode(json.dumps({"format": 1, **FIELDS, **change}).encode(), 2) is None


def test_a_ranks_part_is_recorded_although_it_comes_late_and_no_listing_shows_it():
    shutil.copytree(ROOT / "tests/fixtures/format-2", "run")
    holds("""
        from harness.checkpoint import in_mirror, manifest
        from harness.record.folder import RunFolder
        from harness.remote import records, shard_transfer
        from harness.remote.mirror_upload import MirrorUpload
        from harness.remote.takeover import Stage, Takeover
        from harness.runtime.errors import RunError

        folder, path = RunFolder(pathlib.Path("run")), pathlib.Path("run/checkpoints/step-00000007")
        sent = shard_transfer.send(old.url, str(path), manifest.read(path).files, "0" * 16)
        in_mirror.write(path, in_mirror.Note(old.url, "0" * 16, sent))
        old._awaited = lambda parts: shard_transfer.awaited(folder, parts)
        listing = old.store.listing
        old.store.listing = lambda place: {name: each for name, each in listing(place).items() if len(name) < 50}
        (part := pathlib.Path("store/parts", records.parts_of(sent)[0])).rename("on-its-way")

        (takeover := Takeover(old, folder, Stage(), lambda stage: None, leave_shards=True)).claim()
        upload = MirrorUpload(old, folder, takeover, folder.settings()["checkpoint"], lambda: False, lambda: False)
        with pytest.raises(RunError, match="newest checkpoint"):
            while upload.send(final=True):
                pass
        assert old.record.steps() == [0, 5]
        pathlib.Path("on-its-way").rename(part)
        while upload.send(final=True):
            pass
        assert writer("reader").record.steps() == [0, 5, 7] and not old.is_damaged(7)
    """)
