"""Keeping a run's mirror up to date. It runs in an uploader's process."""

import contextlib
import io
import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.checkpoint import manifest, policy, store
from harness.config.schema import CheckpointConfig
from harness.metrics import rows
from harness.metrics.best import BestTracker
from harness.record import mirror_progress
from harness.record.folder import RunFolder
from harness.remote import fetch, mirrored
from harness.remote.mirror import Mirror
from harness.remote.mirrored import Wanted
from harness.runtime import console, files
from harness.runtime.errors import InputError, RunError, Superseded

LOG_SECONDS = 30.0  # between sendings of the logs alone
LOG_PART_BYTES = 1 << 20  # a growing file's last part is sent again each time

Files = dict[str, list[str]]


class MirrorUpload:
    def __init__(self, url: str, folder: RunFolder, writer: str, rules: dict[str, Any]) -> None:
        self._mirror, self._folder, self._rules = Mirror(url, writer), folder, CheckpointConfig(**rules)
        self._incoming = RunFolder(folder.incoming, url=url)
        self._unchanged: dict[Path, tuple[Any, list[str]]] = {}  # of each log: its size and time, and its parts
        self._passed_over: set[int] = set()
        self._settled: object = None  # the folder's steps and history, when all of it had been sent
        self._sent_at = -LOG_SECONDS

    def claim(self, may_fetch: bool) -> None:
        """Become the mirror's writer. If it is ahead of the folder, fetch it."""
        mirror, folder, incoming = self._mirror, self._folder, self._incoming
        interrupted = (incoming.path / ".whole").exists()
        while True:
            behind = False
            if mirror.read().checkpoints:
                shutil.rmtree(incoming.checkpoints, ignore_errors=True)
                fetch.fetch(mirror, incoming, mirrored.OUTLINE)
                behind = interrupted or not _contains(folder, incoming)
                if behind and not (may_fetch and (interrupted or _contains(incoming, folder))):
                    problem = _conflict(folder, incoming) if may_fetch else Superseded()
                    shutil.rmtree(incoming.path)
                    raise problem
            if mirror.claim():
                break
        if behind:
            console.say(f"Fetching step {self._newest_sent()} from {mirror.url}.")
            shutil.rmtree(incoming.checkpoints)
            fetch.fetch(mirror, incoming, Wanted(logs=True, checkpoints="newest and best"))
            _move_in(incoming, folder)
        shutil.rmtree(incoming.path, ignore_errors=True)
        self.note()

    def rejoin(self) -> None:
        """Go on where an uploader of the same command has died."""
        self._mirror.read()
        self._mirror.require_ours()

    def _newest_sent(self) -> int | None:
        return max(map(int, self._mirror.record.checkpoints), default=None)

    def note(self, problem: str | None = None) -> None:
        known = None if self._mirror.record.number else mirror_progress.read(self._folder)
        step, moment = (known["step"], known["time"]) if known else (self._newest_sent(), self._mirror.record.time)
        mirror_progress.write(self._folder, self._mirror.url, step, moment, problem)

    def send(self, final: bool) -> bool:
        """One round. Gives whether there is more to send."""
        attempts = self._folder.attempts
        seen = store.steps(self._folder.checkpoints), attempts.is_file() and attempts.stat().st_size
        if seen == self._settled and not final and time.monotonic() - self._sent_at < LOG_SECONDS:
            return False
        self._mirror.require_ours()
        missing = self._missing()
        # The newest comes first. A slow link must still get round to those that are kept for good.
        lasting = policy.kept(replace(self._rules, keep_last=1), missing, self._costs(self._summaries(missing)))
        for step in [*missing[-1:], *sorted(lasting - set(missing[-1:]))[:1]]:
            self._commit(step)
        if not missing:
            self._commit(None)
        self._sent_at = time.monotonic()
        self.note()
        if final and self._passed_over & set(seen[0][-1:]):
            raise RunError("The newest checkpoint is damaged.")
        self._settled = None if self._missing() else seen
        return self._settled is None

    def _missing(self) -> list[int]:
        """The local checkpoints that the mirror is to keep, and lacks."""
        there, steps = self._mirror.record.checkpoints, store.steps(self._folder.checkpoints)
        self._passed_over &= set(steps)
        steps = [step for step in steps if step not in self._passed_over]
        return [step for step in steps if there.get(str(step), {}).get("seal") != self._seal(step)]

    def _seal(self, step: int) -> str | None:
        """The head of a manifest has its checksum."""
        with (
            contextlib.suppress(OSError),
            open(store.path_of(self._folder.checkpoints, step) / manifest.NAME, "rb") as file,
        ):
            return file.read(128).partition(b'"checksum": "')[2][:32].decode("latin-1")
        return None

    def _summaries(self, steps: list[int]) -> dict[str, dict[str, Any]]:
        found = dict(self._mirror.record.checkpoints)
        for step in steps:
            with contextlib.suppress(manifest.Damaged):
                one = manifest.read(store.path_of(self._folder.checkpoints, step))
                notes = {"scores": one.notes.scores, "best": one.notes.best}
                found[str(step)] = {"seal": self._seal(step), "frozen": list(one.frozen), **notes}
        return found

    def _costs(self, summaries: dict[str, dict[str, Any]]) -> dict[int, float]:
        bests = [summaries[step]["best"] for step in sorted(summaries, key=int) if summaries[step]["best"]]
        if not bests:
            return {}
        scores = {int(step): one["scores"] for step, one in summaries.items()}
        scores |= {one["step"]: {one["monitor"]: one["value"]} for one in bests}
        cost = BestTracker(bests[-1]["monitor"], bests[-1]["mode"]).cost
        return {step: found for step, one in scores.items() if (found := cost(one)) is not None}

    def _commit(self, step: int | None) -> None:
        """Send the logs, and a checkpoint if one is named."""
        summaries = self._summaries([] if step is None else [step])
        sent = {} if step is None else self._send_checkpoint(step)
        local = store.steps(self._folder.checkpoints)
        if (step is not None and not sent) or not local:
            return
        # One past the local newest is from before the run fell back on an older one.
        steps = [one for one in map(int, summaries) if one <= local[-1]]
        if not (kept := policy.kept(self._rules, steps, self._costs(summaries)) | set(steps) & set(local)):
            return
        listed = {
            path: self._mirror.record.files[path] for one in kept - {step} for path in fetch.paths_of(self._mirror, one)
        }
        listed |= sent | self._send_logs(max(kept))
        if listed != self._mirror.record.files:
            self._mirror.commit(listed, {str(one): summaries[str(one)] for one in sorted(kept)})

    def _send_checkpoint(self, step: int) -> Files:
        """Its files are opened first, since the run may prune them while they are on their way."""
        checkpoints, path = self._folder.checkpoints, store.path_of(self._folder.checkpoints, step)
        with contextlib.ExitStack() as stack:
            try:
                found = manifest.read(path)
                paths = [path / name for name in (manifest.NAME, *found.files)]
                paths += [one for name in found.frozen for one in (checkpoints / name).glob("*.safetensors")]
                opened = {self._name(one): stack.enter_context(open(one, "rb")) for one in paths}
                store.verify(checkpoints, step, self._folder.vet())
            except (manifest.Damaged, FileNotFoundError) as problem:
                if path.exists():
                    console.warn(f"{path} is damaged, so it is not mirrored: {problem}.")
                    self._passed_over.add(step)
                return {}
            there = {name: parts for name, parts in self._mirror.record.files.items() if "/frozen-" in name}
            return {
                name: there.get(name) or self._mirror.upload(file, os.fstat(file.fileno()).st_size)
                for name, file in opened.items()
            }

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder.path).as_posix()

    def _logs(self) -> Iterator[Path]:
        folder = self._folder
        yield from (folder.config, folder.metrics, folder.epochs, folder.log)
        for pattern in ("tensorboard/events.*", "set-aside/rows-*", "set-aside/config-*", "code/[!.]*"):
            yield from folder.path.glob(pattern)

    def _send_logs(self, newest: int) -> Files:
        """As they were at one moment. A restart, which rolls the curve back, shows in attempts.jsonl."""
        for _ in range(3):
            attempts = self._folder.attempts.read_bytes()
            told = _up_to(attempts, newest)
            listed = {self._folder.attempts.name: self._mirror.upload(io.BytesIO(told), len(told), LOG_PART_BYTES)}
            for path in self._logs():
                with contextlib.suppress(FileNotFoundError):
                    listed[self._name(path)] = self._send_log(path, newest if told != attempts else None)
            if self._folder.attempts.read_bytes() == attempts:
                return listed
        return listed | {self._folder.metrics.name: self._send_log(self._folder.metrics, newest)}

    def _send_log(self, path: Path, last_step: int | None) -> list[str]:
        with open(path, "rb") as file:
            stat, there = os.fstat(file.fileno()), self._mirror.record.files.get(self._name(path))
            size = rows.end_of(file, last_step) if path == self._folder.metrics else stat.st_size
            if self._unchanged.get(path) != ((size, stat.st_mtime_ns), there):
                self._unchanged[path] = (size, stat.st_mtime_ns), self._mirror.upload(file, size, LOG_PART_BYTES)
        return self._unchanged[path][1]


def _up_to(attempts: bytes, step: int) -> bytes:
    """The history, until it speaks of a checkpoint after `step`."""
    end = 0
    for line in attempts.splitlines(keepends=True):
        one = files.parse_record(line) or {}
        saved = one.get("event") == "start" or one.get("state") in ("finished", "stopped")
        if saved and one.get("step", 0) > step:
            return attempts[:end]
        end += len(line)
    return attempts


def _contains(one: RunFolder, other: RunFolder) -> bool:
    """Whether the other's newest checkpoint lies on the way to this one's."""
    if (theirs := other.newest_manifest()) is None:
        return True
    if (ours := one.newest_manifest()) is None:
        return False
    saver = [(attempt.number, attempt.started) for attempt in other.history() if attempt.number == theirs.attempt]
    later = [attempt.start_step for attempt in one.history() if attempt.number > theirs.attempt]
    shared = set(saver) <= {(attempt.number, attempt.started) for attempt in one.history()}
    return shared and theirs.step <= min([ours.step, *later])


def _conflict(folder: RunFolder, mirror: RunFolder) -> InputError:
    if not folder.is_same_run(mirror):
        return InputError(f"{mirror} holds another run than {folder}. Give each run a mirror of its own.")
    here, there = (max(store.steps(one.checkpoints)) for one in (folder, mirror))
    return InputError(
        f"{folder} (at step {here}) and {mirror} (at step {there}) have diverged: each has gone on without the other. "
        f"Neither is changed.\nTo go on from the mirror, move {folder} out of the way, and run this again.\n"
        "To go on from the folder, give it a new mirror, or none."
    )


def _move_in(incoming: RunFolder, folder: RunFolder) -> None:
    """If a kill comes in between, the mark makes the next start fetch again."""
    files.write_whole(incoming.path / ".whole", b"")
    for step in store.steps(folder.checkpoints):
        if step >= max(store.steps(incoming.checkpoints)) or step in store.steps(incoming.checkpoints):
            store.remove(folder.checkpoints, step)
    shutil.rmtree(folder.tensorboard, ignore_errors=True)
    for path in sorted(one for one in incoming.path.rglob("*") if one.is_file() and one.name[0] != "."):
        (target := folder.path / path.relative_to(incoming.path)).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, target)
