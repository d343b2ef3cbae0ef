"""Files in an object store, which change all at once and have one writer.

The newest of the numbered records lists every file, as parts that never change. A record is written only if its number
is free, so a machine that takes the next number has fenced out the one before it.
"""

import collections
import dataclasses
import json
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import xxhash

from harness.remote.store import Store
from harness.runtime import files
from harness.runtime.errors import InputError, Superseded

T = TypeVar("T")

FORMAT = 1
PART_BYTES = 8 << 20
IN_FLIGHT = 3  # parts, which is all the memory that a file of any size takes


@dataclass(frozen=True)
class Record:
    number: int = 0
    writer: str = ""
    claim: int = 0  # the number of the writer's first record
    time: float = 0.0  # when the files were last sent. Nothing is decided by it
    files: dict[str, list[str]] = field(default_factory=dict)  # by path: its parts, each named NUMBER-CHECKSUM
    checkpoints: dict[str, dict[str, Any]] = field(default_factory=dict)  # by step: what retention goes by


class Mirror:
    def __init__(self, url: str, writer: str = "") -> None:
        self.url, self._store, self._writer = url, Store(url), writer
        self.record = Record()  # the newest that has been seen
        self._known: dict[str, str] = {}  # the parts that are in the store, by checksum
        self._pool = ThreadPoolExecutor(IN_FLIGHT)

    def _numbers(self) -> list[int]:
        return [int(name[:-5]) for name in self._store.names("records") if name[:-5].isdigit()]

    def read(self) -> Record:
        """Look up the newest record. One that a power cut has torn counts as a copy of the one before."""
        numbers, self.record = self._numbers(), Record()
        for number in reversed(numbers):
            if (content := self._store.get(_key(number))) is None:  # pruned meanwhile
                return self.read()
            if fields := files.parse_record(content):
                if fields.pop("format", None) != FORMAT:
                    raise InputError(f"{self.url} is in a format that this harness does not read. Upgrade it.")
                self.record = Record(**{one.name: fields[one.name] for one in dataclasses.fields(Record)})
                break
        self.record = dataclasses.replace(self.record, number=max(numbers, default=0))
        self._known = _by_checksum(self.record)
        return self.record

    def mirrors_inside(self) -> list[str]:
        names = self._store.folders()
        if "records" in names:
            return [self.url]
        return [url for name in names for url in Mirror(f"{self.url}/{name}").mirrors_inside()]

    def download(self, parts: Iterable[str], path: Path) -> bool:
        """Gives whether every part was there, and as it was written."""
        path.parent.mkdir(parents=True, exist_ok=True)
        whole = True
        with files.replacing(path) as partial, open(partial, "wb") as file:
            for name, content in self._each(lambda name: (name, self._store.get(f"parts/{name}")), parts):
                whole &= content is not None and name.endswith(xxhash.xxh3_128_hexdigest(content))
                file.write(content or b"")
        return whole

    def _each(self, work: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
        running: collections.deque[Future[T]] = collections.deque()
        try:
            for item in items:
                running.append(self._pool.submit(work, item))
                if len(running) == IN_FLIGHT:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            for one in running:
                one.exception()

    # The writer's side

    def claim(self) -> bool:
        """Become the writer, unless there is a newer record than the one that was read."""
        number = self.record.number + 1
        claim = dataclasses.replace(self.record, number=number, writer=self._writer, claim=number)
        if not self._create(claim) or max(self._numbers()) != number:  # a pruned number can be taken again
            return False
        if self._create(claim):
            self._store.delete([_key(number)])
            raise InputError(
                f"{self.url} ignores create-if-absent, so two machines could overwrite each other there. "
                "Choose a store that honours it, as S3, GCS, Azure and MinIO do."
            )
        self.record = claim
        return True

    def _create(self, record: Record) -> bool:
        content = json.dumps({"format": FORMAT, **vars(record)}).encode()
        return self._store.put(_key(record.number), content, if_absent=True)

    def is_current(self) -> bool:
        return max(self._numbers(), default=0) == self.record.number

    def require_ours(self) -> None:
        """A record of ours may have arrived although its answer did not."""
        strays, next_number = set(self._known.values()), self.record.number + 1
        if (self.is_current() or self.read()) and self.record.writer == self._writer:
            return
        # Parts that were on their way when this process froze. No other writer uses that number for any.
        strays = {name for name in strays - set(self._known.values()) if int(name.partition("-")[0]) == next_number}
        self._store.delete([f"parts/{name}" for name in strays])
        raise Superseded

    def upload(self, file: BinaryIO, size: int, part_bytes: int = PART_BYTES) -> list[str]:
        """Send the parts that the store lacks. They count for nothing until a record names them."""
        number = self.record.number + 1

        def send(content: bytes) -> str | None:
            if (checksum := xxhash.xxh3_128_hexdigest(content)) not in self._known:
                if not self.is_current():
                    return None
                self._store.put(f"parts/{number:010}-{checksum}", content)
                self._known[checksum] = f"{number:010}-{checksum}"
            return self._known[checksum]

        file.seek(0)
        parts = [*self._each(send, (file.read(min(part_bytes, size - at)) for at in range(0, size, part_bytes)))]
        if None in parts:
            self.require_ours()
            return self.upload(file, size, part_bytes)
        return list(filter(None, parts))

    def commit(self, listed: dict[str, list[str]], checkpoints: dict[str, dict[str, Any]]) -> None:
        """Make these the mirror's files, and delete all else."""
        before = self.record
        record = Record(before.number + 1, self._writer, before.claim, time.time(), listed, checkpoints)
        if not (self.is_current() and self._create(record)):
            self.require_ours()
            return
        self.record, self._known = record, _by_checksum(record)
        used = {name for parts in listed.values() for name in parts}
        unused = [name for name in self._store.names("parts") if name not in used and name < f"{record.number + 1:010}"]
        # A claim stays for good: it is the number that the writer before would take next.
        old = [number for number in self._numbers() if record.claim < number < record.number]
        self.require_ours()
        self._store.delete([*(f"parts/{name}" for name in unused), *map(_key, old)])


def _key(number: int) -> str:
    return f"records/{number:010}.json"


def _by_checksum(record: Record) -> dict[str, str]:
    return {name.partition("-")[2]: name for parts in record.files.values() for name in parts}
