"""Saving and restoring tracked objects in this process, through real checkpoints and without a loop."""

from pathlib import Path

from harness.checkpoint import store
from harness.checkpoint.checkpointer import Checkpointer, Snapshot
from harness.checkpoint.manifest import Manifest
from harness.checkpoint.notes import Notes
from harness.checkpoint.state import State
from harness.config.schema import CheckpointConfig

FOLDER = Path("checkpoints")
ORIGIN = {"step": 0, "epoch": 0, "offset": 0}


def tracking(**objects):
    """A new State of these objects, restored and verified if there is a checkpoint."""
    steps = store.steps(FOLDER)
    state = State(FOLDER, store.verify(FOLDER, steps[-1]) if steps else None)
    state.restore_all(state.add(objects))
    assert state.verify() == []
    return state


def save(state):
    """Write the next checkpoint, and return its manifest."""
    step = max(store.steps(FOLDER), default=0) + 1
    rules = CheckpointConfig(every_steps=None, every_seconds=None, keep_last=9, keep_every=None, keep_best=0)
    checkpointer = Checkpointer(FOLDER, rules, lambda evaluation: None, state=state)
    captured = state.capture()
    content = Manifest(step, 0, 0, ORIGIN, 1, Notes(), captured.kinds, captured.state)
    checkpointer.save(Snapshot(content, captured.tensors, 0), lambda: None)
    checkpointer.wait()
    checkpointer.close()
    return store.verify(FOLDER, step)


def assert_continues(script):
    """Check a script, which returns `(objects, step)`, over two resumes and a roll-back before each.

    `step()` changes the objects through the script's own names for them, and returns what it sees.
    """
    _, step = script()
    straight = [repr(step()) for _ in range(9)]
    assert len(set(straight)) == len(straight)
    for start in (0, 3, 6):
        objects, step = script()
        state = tracking(**objects)
        assert [repr(step()) for _ in range(3)] == straight[start : start + 3]
        saved = save(state)
        extra = repr(step())
        state.roll_back_to(saved)
        assert state.verify() == [] and repr(step()) == extra
