"""`Feed` turns each call of `run.batches` into batches, and notices a loop that does not use them as they come."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from harness.config.settings import compare_flat
from harness.data import batches, loaders, sampler_state
from harness.data.batches import BatchSource, Cursor, Draw
from harness.run.core import RunCore
from harness.runtime import console, seeding, torch_private
from harness.runtime.errors import InputError
from harness.script.batches import DrawSettings, LoaderSource, Request
from harness.script.loop_state import LoopState
from harness.script.side_loader import SideLoader, consumer_site

FURTHER_LOADER = "For a further loader, give it a name: run.batches(other, name='other')."


class Feed:
    """A Feed holds the first loader's `Draw`, and the positions of the named loaders beside it."""

    def __init__(self, core: RunCore, loop_state: LoopState) -> None:
        self._core = core
        self._loop_state = loop_state
        self.epoch_batches: int | None = None  # a drill cuts the first loader's epochs to this many batches
        self._sides: dict[str, SideLoader] = {}
        self._kept: dict[str | None, tuple[Any, Draw]] = {}  # by the loader's name: a source's keeper, and its Draw
        self._first_tensor: Callable[[], Any] | None = None  # a weak reference into the first batch that was drawn
        self._warned = False

    def main(self, request: Request) -> BatchSource:
        """Return the source of the first loader's batches, which moves the run's own cursor."""
        notes = self._core.notes
        notes.data = self._checked(request, notes.data)
        draw = self._draw(request)
        if self.epoch_batches:
            draw = batches.shortened(draw, self.epoch_batches * request.source.batch_offset)
        return BatchSource(self._core.cursor, draw)

    def side(self, name: str) -> SideLoader:
        """Return the named loader, at its saved position if this is its first use."""
        if name not in self._sides:
            self._sides[name] = SideLoader(name, self._core.notes.loaders.get(name, {}))
        return self._sides[name]

    def side_batches(self, request: Request, name: str) -> Iterator[Any]:
        """Return an iterator over a named loader's batches."""
        saved = self._core.notes.loaders.get(name, {})
        fingerprint = self._checked(request, saved.get("data", {}))
        self._core.notes.loaders = {**self._core.notes.loaders, name: {**saved, "data": fingerprint}}
        return self.side(name).batches(self._draw(request), request.endless)

    def first_epoch(self, request: Request) -> Iterator[Any]:
        """Yield the batches that a new run would begin with. No position moves, and no sampler changes."""
        source = request.source
        with contextlib.ExitStack() as undo:
            if isinstance(source, LoaderSource):
                undo.enter_context(sampler_state.preserved(loaders.sampler_of(source.loader)))
                draw = source.draw(self._settings(request))
            else:
                draw = self._draw(request)
            yield from BatchSource(Cursor(), draw).rest_of_epoch()

    def epoch_length(self, request: Request) -> int | None:
        """Return the number of batches in an epoch, if the source knows it."""
        try:
            length = len(request.source)
        except TypeError:
            return None
        return min(length, self.epoch_batches or length)

    def _checked(self, request: Request, saved: dict[str, Any]) -> dict[str, Any]:
        """Return the fingerprint to keep for a source. Raise if it is not the source that the run has had so far."""
        ranks = self._core.options.ranks
        fingerprint = request.source.fingerprint(ranks.size)
        if ranks.rank and "samples" in saved:  # a rank's share of the samples is its own, and rank 0's is on record
            fingerprint["samples"] = saved["samples"]
        changes = compare_flat(saved or fingerprint, fingerprint)
        if changes:
            raise InputError(
                f"The batches of {self._core.options.folder} have changed: {'; '.join(map(str, changes))}. "
                "They must be the same throughout a run. Put them back, or start another run. "
                f"To validate, use a DataLoader by itself. {FURTHER_LOADER}"
            )
        return saved or fingerprint

    def _settings(self, request: Request, state: sampler_state.SamplerState | None = None) -> DrawSettings:
        options = self._core.options
        seed = options.seed if request.name is None else seeding.derive(options.seed, "loader", request.name)
        return DrawSettings(seed, options.ranks.rank, self._core.notes.data_version, state)

    def _draw(self, request: Request) -> Draw:
        source = request.source
        keeper, draw = self._kept.get(request.name, (None, None))
        if draw is None or keeper is not source.keeper:
            state = None
            if isinstance(source, LoaderSource):
                state = self._loop_state.sampler_state(source.loader, f"batches {request.name or ''}".strip())
            draw = source.draw(self._settings(request, state))
            if source.keeper is not None:
                self._kept[request.name] = source.keeper, draw
        self._loop_state.untracked.pass_over_generators_in(source)
        return draw

    def find_zipped_sides(self) -> None:
        """Mark the named loaders that the same `zip` has drawn from just before the first one."""
        site = consumer_site()
        for side in self._sides.values():
            side.runs_ahead = side.first_site == site

    def note_positions(self, ends_epoch: bool) -> None:
        """Put the named loaders' positions into the notes, for a checkpoint of the step that is ending."""
        notes = self._core.notes
        for name, side in self._sides.items():
            position = side.position() if ends_epoch else side.position_after_step()
            notes.loaders = {**notes.loaders, name: {**notes.loaders.get(name, {}), **position}}
            side.first_site = None

    def see_batch(self, batch: Any) -> None:
        """Remember the first batch weakly. If it is still alive long after its step, the loop is caching."""
        if self._first_tensor is None:
            tensors = [leaf for leaf in torch_private.tree_leaves(batch) if isinstance(leaf, torch.Tensor)]
            self._first_tensor = weakref.ref(tensors[0]) if tensors else lambda: None

    @property
    def has_drawn(self) -> bool:
        """Return whether the loop has taken any batch from `run.batches` in this attempt."""
        return self._first_tensor is not None

    @property
    def is_cached(self) -> bool:
        """Return whether the script is still holding on to the first batch."""
        return self._first_tensor is not None and self._first_tensor() is not None

    def warn_of_kept_batches(self, what: str) -> None:
        """Say, once, that the loop trains on batches that no checkpoint holds."""
        if self._warned:
            return
        self._warned = True
        console.warn(
            f"{what} A checkpoint holds only the position in the data, so a resume will train on other batches. "
            "Draw each step's batches in that step. For one pass after another, use run.batches(loader, endless=True)."
        )
        resumed = self._core.resumed
        if self.is_cached and resumed and resumed.step > self._core.origin.step and not self._core.overlapping:
            self._core.mark_seam_broken("the loop caches its batches, and the resume has filled that cache with others")
