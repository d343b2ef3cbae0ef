"""The protocol, with each writer stopped at the moments that matter. In new interpreters, since obstore cannot fork."""

import textwrap

from support import python

SETTING = """
import io, pathlib, pytest
from harness.remote.mirror import Mirror
from harness.runtime.errors import Superseded

def writer(name):
    (mirror := Mirror(pathlib.Path("store").absolute().as_uri(), name)).read()
    return mirror

def write(mirror, content):
    mirror.commit({"file": mirror.upload(io.BytesIO(content), len(content), 2)}, {})

def store():
    return {path: path.read_bytes() for path in pathlib.Path("store").rglob("*") if path.is_file()}

def content():
    reader = writer("reader")
    assert reader.download(reader.record.files["file"], pathlib.Path("fetched"))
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
        old.is_current = lambda: True  # it had looked just before it froze
        parts += old.upload(io.BytesIO(b"later"), 5, 2)
        assert not old._create(old.record.__class__(old.record.number + 1)) and store() != before
        del old.is_current
        with pytest.raises(Superseded):
            old.commit({"file": parts}, {})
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
