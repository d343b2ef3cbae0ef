"""This module writes to a mirror, as its one writer.

A record is written only if its number is free, so a machine that takes the next number has fenced out the one before
it. No clock is involved.
"""

import dataclasses
import time
from collections.abc import Callable
from typing import Any, BinaryIO

import xxhash

from harness.remote import records
from harness.remote.mirror import PART_BYTES, Mirror
from harness.remote.records import Files, Record
from harness.runtime.errors import InputError, Superseded, Unreachable


class MirrorWriter(Mirror):
    """A `MirrorWriter` claims a mirror, sends parts, and commits records. `writer` is the id of its command."""

    def __init__(self, url: str, writer: str, awaited: Callable[[list[str]], set[str]] = lambda parts: set()) -> None:
        """`awaited` picks, from parts that no record lists, those that ranks have sent and that are still needed."""
        super().__init__(url)
        self._awaited = awaited
        self._writer = writer
        self._sent: dict[str, str] = {}  # the names of the parts that no record lists yet, by checksum

    def require_create_if_absent(self) -> None:
        """Refuse a store that lets a name be created twice. The test claims nothing, and leaves nothing."""
        key = f"records/probe-{self._writer}"
        self.store.put(key, b"probe", if_absent=True)
        created_twice = self.store.put(key, b"probe", if_absent=True)
        self.store.delete([key])
        if created_twice:
            raise InputError(
                f"{self.url} ignores create-if-absent, so two machines could overwrite each other there. "
                "Choose a store that honours it, as S3, GCS, Azure and MinIO do."
            )

    def is_ours(self) -> bool:
        """Return whether this command wrote the newest record that has been seen."""
        return self.record.writer == self._writer

    def claim(self) -> bool:
        """Become the writer and return True, unless there is a newer record than the one that was read."""
        number = self.record.number + 1
        claim = dataclasses.replace(self.record, number=number, writer=self._writer, claim=number)
        if self._stored and not claim.checkpoints and not self.is_doubled:
            # Without a backup, a first upload that was cut short looks like one whose record was removed.
            set_aside = {**claim.set_aside, f"unlisted-{self.record.number}": sorted(self._stored)}
            claim = dataclasses.replace(claim, set_aside=set_aside)
        return self._create(claim)

    def _create(self, record: Record) -> bool:
        """Write a record and then its backup. Return False if its number has been taken."""
        content = records.encode(record)
        main, backup = (f"records/{name}" for name in records.names_for(record.number))
        if not self.store.put(main, content, if_absent=True):
            return False
        if max(self._record_numbers(), default=0) > record.number:  # a number that was pruned is free again
            return False
        self.store.put(backup, content)
        self.record = record
        self._newest_number = record.number
        self.damage = None
        self.is_doubled = True
        self.has_lost_record = False
        return True

    def outage(self) -> Unreachable:
        """Return the error for a mirror whose records have vanished, as when its drive is unmounted."""
        return Unreachable(f"Cannot reach {self.url}: the run's records are not there. Is its drive mounted?")

    def _has_newer_record(self) -> bool:
        """Return whether a record has a higher number than ours. Records that are absent are an outage."""
        newest = max(self._record_numbers(), default=0)
        if newest < self.record.claim:
            raise self.outage()
        return newest > self.record.number

    def require_ours(self) -> None:
        """Raise `Superseded` if another writer has claimed the mirror."""
        if not self._has_newer_record():
            return
        next_number = self.record.number + 1
        self.read()
        if self.is_ours():  # a record of ours arrived, although the store's answer did not
            return
        # These were on their way when this process froze. The other writer's claim has their number, and has no parts.
        strays = {name for name in self._sent.values() if records.number_of(name) == next_number}
        strays -= {*records.parts_of(self.record.files), *records.parts_of(self.record.set_aside)}
        self.store.delete([f"parts/{name}" for name in sorted(strays)])
        raise Superseded

    def look_over(self) -> None:
        """Notice any damage to our own record, and any part that has changed or vanished."""
        self.require_ours()
        self.is_doubled = True
        self._read_record(self.record.number)
        self._list_parts()

    def upload(self, file: BinaryIO, size: int, part_bytes: int = PART_BYTES) -> list[str]:
        """Send the parts of a file that the store lacks, and return the names of all. No record lists them yet."""
        number = self.record.number + 1
        known = {records.checksum_of(name): name for name in records.parts_of(self.record.files)}

        def send(content: bytes) -> str | None:
            checksum = xxhash.xxh3_128_hexdigest(content)
            for name in filter(None, (self._sent.get(checksum), known.get(checksum))):
                if name not in self._verdicts:
                    self._get_part(name)
                if self._verdicts[name]:
                    return name
            if self._has_newer_record():
                return None
            name = f"{number:010}-{checksum}"
            self.store.put(f"parts/{name}", content)
            self._stored.pop(name, None)
            self._verdicts[name] = True
            self._sent[checksum] = name
            return name

        file.seek(0)
        contents = (file.read(min(part_bytes, size - offset)) for offset in range(0, size, part_bytes))
        parts = list(self._each(send, contents))
        if None in parts:
            self.require_ours()
            return self.upload(file, size, part_bytes)
        return list(filter(None, parts))

    def adopt(self, parts: list[str]) -> bool:
        """Treat parts that the ranks have hashed and sent like our own. Return False if one is gone or damaged."""
        self._adopted = parts
        self._list_parts()
        for name in parts:
            self._verdicts.setdefault(name, name in self._stored)
        return bool(self.verdict(parts))

    def commit(self, listed: Files, **fields: Any) -> bool:
        """Make these the mirror's files, with the record's other `fields`, and delete the parts that are left over.

        Return False, with nothing changed, if a part that was taken for sound has changed or vanished meanwhile.
        """
        # A damaged part that has been sent again mends every file that shares it.
        listed = {
            path: [self._sent.get(records.checksum_of(name), name) for name in parts] for path, parts in listed.items()
        }
        sound = [name for name in records.parts_of(listed) if self._verdicts.get(name)]
        self.require_ours()
        self._list_parts()
        if not self.verdict(sound):
            return False
        tags = {} if self.store.folder else {name: self._stored[name].tag for name in sound}
        number = self.record.number + 1
        record = dataclasses.replace(self.record, number=number, time=time.time(), files=listed, tags=tags, **fields)
        if not self._create(record):
            self.require_ours()
            return False
        self._sent = {}
        self._adopted = []
        self._delete_unused()
        return True

    def _delete_unused(self) -> None:
        """Delete the parts that the new record does not name, and this writer's records before it."""
        record = self.record
        used = {*records.parts_of(record.files), *records.parts_of(record.set_aside)}
        unused = [name for name in self._stored if name not in used and records.number_of(name) <= record.number]
        unused = sorted(set(unused) - self._awaited(unused))
        # A claim stays for good: it is the number that the writer before would take next.
        numbers = [number for number in self._record_numbers() if record.claim < number < record.number]
        keys = [f"records/{name}" for number in numbers for name in records.names_for(number)]
        self.require_ours()
        self.store.delete([*keys, *(f"parts/{name}" for name in unused)])
        for name in unused:
            del self._stored[name]
            self._verdicts.pop(name, None)
