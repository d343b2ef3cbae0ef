"""This module reads a mirror, and keeps track of which of its parts are sound.

The newest of the numbered records lists every file as parts that never change, so the files change all at once.
"""

import collections
import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import xxhash

from harness.remote import records
from harness.remote.records import DamagedMirror, Record
from harness.remote.store import Listed, Store
from harness.runtime import files
from harness.runtime.errors import InputError

T = TypeVar("T")

PART_BYTES = 8 << 20
LOG_PART_BYTES = 1 << 20  # smaller, since a growing file's last part is sent again each time
IN_FLIGHT = 3  # parts, which is all the memory that a checkpoint of any size takes


class Mirror:
    """A `Mirror` reads the newest record, and the parts that it names. It changes nothing."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.store = Store(url)
        self.record = Record()  # the newest that has been seen
        self.damage: str | None = None  # a sentence on what is wrong with the newest record's files
        self.is_doubled = True  # whether that record and its backup are both there and sound
        self.has_lost_record = False  # whether `record` stands in for a newer one that cannot be read
        self._newest_number = 0  # of any record file
        self._stored: dict[str, Listed] = {}  # the parts, as last listed
        self._verdicts: dict[str, bool] = {}  # whether a part is sound, for those that have been looked at
        self._adopted: list[str] = []  # the ranks' parts that the next record is to list
        self._pool = ThreadPoolExecutor(IN_FLIGHT)

    # Records

    def read(self) -> Record:
        """Look up the newest record. If neither of its files can be read, the one before stands in for it."""
        while True:
            numbers = self._record_numbers()
            self._newest_number = max(numbers, default=0)
            self.record = self._newest_readable(numbers)
            self._list_parts()
            # Parts are sent under the number of the record to come, so any beyond that had a record of their own.
            newest_part = max(map(records.number_of, self._stored), default=0)
            due = newest_part if newest_part > self._newest_number + 1 else self._newest_number
            if (self.record.number == due and not self.damage) or self.is_current():  # else a writer got in between
                break
        self.has_lost_record = self.record.number < due
        if self.has_lost_record:
            self._stand_in_for(due)
        return self.record

    def _record_numbers(self) -> list[int]:
        names = filter(records.RECORD_NAME.fullmatch, self.store.listing("records"))
        return sorted(set(map(records.number_of, names)))

    def _newest_readable(self, numbers: list[int]) -> Record:
        self.damage = None
        self.is_doubled = True
        for number in reversed(numbers):
            if record := self._read_record(number):
                return record
        return Record()

    def _read_record(self, number: int) -> Record | None:
        """Return a record from whichever of its two files is sound, and note what is wrong with the other."""
        names = records.names_for(number)
        contents = [self.store.get(f"records/{name}") for name in names]
        main, backup = (records.decode(content or b"", number) for content in contents)
        if not (main or backup) and any(records.is_of_later_format(content or b"") for content in contents):
            raise InputError(f"{self.url} is in a format that this harness does not read. Upgrade it.")
        self.is_doubled = self.is_doubled and bool(main and backup)
        if not main:
            self.damage = f"records/{names[0]} is damaged or missing in {self.url}. Its backup is used."
        elif not backup and contents[1] is not None:  # one that is absent may be on its way
            self.damage = f"records/{names[1]} is damaged in {self.url}. Nothing is lost."
        return main or backup

    def _stand_in_for(self, number: int) -> None:
        """Go on with an older record. Any part may be the lost record's, so none of them will ever be deleted."""
        name = f"records/{records.names_for(number)[0]}"
        self.damage = f"{name} is damaged or missing in {self.url}, and has no sound backup."
        self.is_doubled = False
        set_aside = {**self.record.set_aside, name: sorted(self._stored)}
        self.record = dataclasses.replace(self.record, number=number, writer="", set_aside=set_aside)

    def holds_run(self) -> bool:
        """Return whether the record that was read lists a checkpoint. Damage is never taken for "no run"."""
        if self.record.checkpoints:
            return True
        if self.has_lost_record and self._stored:
            raise DamagedMirror(
                f"{self.damage} Nothing is changed. Put back a copy of that file, or run this command where the run's "
                "folder is, which mends the mirror. For a new run, choose another mirror."
            )
        self._refuse_shortened_url()
        return False

    def _refuse_shortened_url(self) -> None:
        """Refuse to overlook a run that an earlier release put at the URL cut off at its `#`."""
        shortened = self.url.partition("#")[0].rstrip("/")
        if shortened == self.url or self.store.folder:
            return
        record = Mirror(shortened).read()
        if record.checkpoints and not record.config:
            raise InputError(
                f"{self.url} is empty, and an earlier release would have sent its run to {shortened}, which holds one. "
                "Name that URL to go on with it, or write %23 for the # to start anew."
            )

    def is_current(self) -> bool:
        """Return whether no record has been added since the last one that was read or written."""
        return max(self._record_numbers(), default=0) <= self._newest_number

    def mirrors_inside(self) -> list[str]:
        """Return the URLs of the mirrors at or under this one's."""
        names = self.store.folders()
        if "records" in names:
            return [self.url]
        return [url for name in names for url in Mirror(f"{self.url}/{name.replace('%', '%25')}").mirrors_inside()]

    # Parts

    def _list_parts(self) -> None:
        """List the parts. What was known of one is forgotten if it has changed since the last listing."""
        before = self._stored
        listing = self.store.listing("parts")
        self._stored = {name: listed for name, listed in listing.items() if records.PART_NAME.fullmatch(name)}
        # Other hosts wrote the ranks' parts, and a network drive's listing may lag behind them.
        for name in {*self._adopted, *records.parts_of(self.record.files)} - self._stored.keys():
            if records.save_of(name) and (listed := self.store.look_up(f"parts/{name}")):
                self._stored[name] = listed
        self._verdicts = {
            name: sound
            for name, sound in self._verdicts.items()
            if name in self._stored and (self._stored[name] == before[name] if name in before else sound)
        }
        for name in records.parts_of(self.record.files):
            if name not in self._stored:
                self._verdicts[name] = False
            elif self.record.tags.get(name) == self._stored[name].tag and not self.store.folder:
                # An object store checks what it holds. A drive does not, so its parts are always read back.
                self._verdicts.setdefault(name, True)

    def verdict(self, parts: Iterable[str]) -> bool | None:
        """Return True if all the parts are known to be sound, False if one is known not to be, and otherwise None."""
        verdicts = {self._verdicts.get(name) for name in parts}
        if False in verdicts:
            return False
        return None if None in verdicts else True

    def is_damaged(self, step: int) -> bool:
        """Return whether a part of one of the record's checkpoints is known to be damaged or missing."""
        return self.verdict(records.parts_of(self.record.files_of(step))) is False

    def verify(self, parts: Sequence[str]) -> bool:
        """Return whether all the parts are sound. Those that have not been looked at yet are read back."""
        for _ in self._each(self._get_part, [name for name in parts if name not in self._verdicts]):
            pass
        return bool(self.verdict(parts))

    def _get_part(self, name: str) -> bytes:
        content = self.store.get(f"parts/{name}")
        self._verdicts[name] = content is not None and _is_part(content, name)
        return content or b""

    def download(self, parts: Sequence[str], target: Path, local: Path | None = None) -> bool:
        """Write a file from its parts, and return whether all were sound. Those that `local` has are taken from it."""

        def obtain(job: tuple[str, bytes | None]) -> tuple[bytes, bool]:
            name, content = job
            if content is not None:
                return content, True
            return self._get_part(name), self._verdicts[name]

        target.parent.mkdir(parents=True, exist_ok=True)
        is_whole = True
        with contextlib.ExitStack() as stack:
            output = stack.enter_context(open(stack.enter_context(files.replacing(target)), "wb"))
            at_hand: Iterable[bytes | None] = [None] * len(parts)
            if local and local.is_file():
                at_hand = self._parts_in(stack.enter_context(open(local, "rb")), parts)
            for content, is_sound in self._each(obtain, zip(parts, at_hand, strict=True)):
                output.write(content)
                is_whole &= is_sound
        return is_whole

    def begins_with(self, file: BinaryIO, size: int, parts: Sequence[str]) -> bool:
        """Return whether the first `size` bytes of a local file begin with these parts. Nothing is downloaded."""
        return all(content is not None for content in self._parts_in(file, parts)) and file.tell() <= size

    def equals(self, path: Path, parts: Sequence[str]) -> bool:
        """Return whether a local file consists of exactly these parts. Nothing is downloaded."""
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            return self.begins_with(file, size, parts) and file.tell() == size
        return False

    def _parts_in(self, file: BinaryIO, parts: Sequence[str]) -> Iterator[bytes | None]:
        """Yield each part's content as a local file has it, or None where the file has something else."""
        offset = file.seek(0)
        for name in parts:
            # A damaged part no longer tells its size, but then it is a whole part or the rest of the file.
            sizes = [self._stored[name].size] if name in self._stored else []
            sizes += [PART_BYTES, LOG_PART_BYTES]
            for size in sizes:
                file.seek(offset)
                content = file.read(size)
                if _is_part(content, name):
                    offset += len(content)
                    yield content
                    break
            else:
                offset += sizes[0]
                yield None

    def _each(self, work: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
        """Yield the result of `work` for each item in order, with a few of them under way at once."""
        running: collections.deque[Future[T]] = collections.deque()
        try:
            for item in items:
                running.append(self._pool.submit(work, item))
                if len(running) == IN_FLIGHT:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            for future in running:
                future.exception()  # waits for it


def _is_part(content: bytes, name: str) -> bool:
    return xxhash.xxh3_128_hexdigest(content) == records.checksum_of(name)
