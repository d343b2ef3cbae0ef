"""Make a sharded checkpoint comparable with an unsharded one, whose tensors have checksums of another kind."""

from pathlib import Path

from harness.checkpoint import manifest
from harness.checkpoint.in_mirror import OnlyInMirror
from harness.checkpoint.manifest import Damaged, LeafDigests, Manifest


def as_unsharded(folder: Path) -> LeafDigests | None:
    """Return the leaves that a checkpoint would have in format 1, or None if its files are not all there and sound."""
    from harness.checkpoint import tree  # these two import torch, which other comparisons do without
    from harness.checkpoint.reader import CheckpointReader

    try:
        saved = manifest.verify(folder)
    except (Damaged, OnlyInMirror):
        return None
    reader = CheckpointReader.at(folder, saved)
    return manifest.leaves(saved.state, {name: tree.describe(reader.read(name)) for name in saved.tensors})


def leaves_beside(folder: Path, saved: Manifest, other_format: int) -> LeafDigests | None:
    """Return the leaves by which to compare the checkpoint in `folder` with one in another format, or the same."""
    return as_unsharded(folder) if saved.format > other_format else saved.leaves()
