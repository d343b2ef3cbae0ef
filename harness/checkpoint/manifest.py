"""manifest.json: what a checkpoint holds, and the checksums that prove it."""

import dataclasses
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from harness.checkpoint.notes import Notes
from harness.runtime import files
from harness.runtime.errors import InputError, RunError

FORMAT = 1
NAME = "manifest.json"
ALGORITHM = "xxh3_128"
MAX_BYTES, MAX_VALUES = 64 << 20, 4_000_000

_SEAL = re.compile(rb'"checksum": "([0-9a-f]{32})"')  # the first one is the manifest's own
_FORMAT = re.compile(rb'\s*\{\s*"format":\s*(\d{1,9})\b')
_BLANK = b"0" * 32

LeafDigests = dict[str, str]


class Damaged(Exception):
    """A checkpoint is not what was written. The text says where."""


class TooLarge(RunError):
    """The state has more outside its tensors than a manifest can hold."""


@dataclass(frozen=True)
class Manifest:
    step: int
    epoch: int
    offset: int  # how many samples of that epoch are used up
    origin: dict[str, int]  # the step, epoch and offset at which the run began
    attempt: int
    notes: Notes
    kinds: dict[str, str]  # for each entry of the state: module, optimizer, scheduler...
    state: dict[str, Any]
    tensors: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    on_host: list[str] = dataclasses.field(default_factory=list)  # tensors kept off the model's accelerator
    non_finite: list[str] = dataclasses.field(default_factory=list)  # buffers that were so from the start
    files: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    frozen: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)  # the folders that hold the rest

    def leaves(self) -> LeafDigests:
        return leaves(self.state, self.tensors)

    def only(self, kind: str, usual: str) -> str | None:
        """The name of the entry of a kind. A user's own loop may not have given it the usual one."""
        names = [name for name, one in self.kinds.items() if one == kind and (name != "ema" or usual == "ema")]
        return usual if usual in names else names[0] if len(names) == 1 else None


def leaves(state: Mapping[str, Any], tensors: Mapping[str, Mapping[str, Any]]) -> LeafDigests:
    """Each logical value of a state, as text under its path. Equal states have equal leaves."""
    found = {}

    def visit(node: Any, path: str) -> None:
        if isinstance(node, dict) and "$tensor" in node:
            tensor = tensors[node["$tensor"]]
            found[path] = f"{tensor['dtype']}{tensor['shape']} {tensor['checksum']}"
        elif isinstance(node, dict) and node:
            for key, item in node.items():
                # The order of an optimizer's parameters means nothing, since their state goes by name.
                ordered = key == "params" and "/param_groups/" in path and isinstance(item, list)
                visit(sorted(item, key=str) if ordered else item, f"{path}/{key}")
        elif isinstance(node, list) and any(isinstance(item, dict | list) for item in node):
            for index, item in enumerate(node):
                visit(item, f"{path}/{index}")
        else:
            found[path] = json.dumps(node)

    for name, entry in state.items():
        visit(entry, name)
    return found


def differing_leaves(first: LeafDigests, second: LeafDigests) -> list[str]:
    return [path for path in {**first, **second} if first.get(path) != second.get(path)]


def digest(found: LeafDigests) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(found, sort_keys=True).encode())


def checksum(path: Path) -> dict[str, Any]:
    hasher, size, block = xxhash.xxh3_128(), 0, memoryview(bytearray(1 << 18))
    with open(path, "rb", buffering=0) as file:
        while length := file.readinto(block):
            hasher.update(block[:length])
            size += length
    return {"bytes": size, "checksum": hasher.hexdigest()}


def encode(manifest: Manifest) -> bytes:
    head = {"format": FORMAT, "algorithm": ALGORITHM, "checksum": _BLANK.decode()}
    fields = {**head, "digest": digest(manifest.leaves()), **vars(manifest), "notes": vars(manifest.notes)}
    lines = ",\n".join(f' "{key}": {json.dumps(value)}' for key, value in fields.items())
    content = f"{{\n{lines}\n}}\n".encode()
    if _is_too_large(content):
        raise TooLarge(
            f"The state has over {MAX_BYTES >> 20} MiB, or {MAX_VALUES:,} values, outside tensors. Move them into some."
        )
    return content.replace(_BLANK, xxhash.xxh3_128_hexdigest(content).encode(), 1)


def read(folder: Path) -> Manifest:
    """The manifest of a checkpoint, if its own checksum holds. The other files are not looked at."""
    try:
        content = files.read_limited(folder / NAME, MAX_BYTES).replace(b"\r\n", b"\n")
    except FileNotFoundError:
        raise Damaged(f"{NAME} is missing") from None
    except PermissionError as problem:
        raise InputError(f"Cannot read {folder / NAME}: {problem.strerror}. Correct its permissions.") from None
    except (OSError, ValueError) as problem:
        raise Damaged(f"{NAME} cannot be read: {problem}") from None
    number = int(match[1]) if (match := _FORMAT.match(content)) else FORMAT
    if number > FORMAT and not _is_flipped(content, number):
        raise InputError(f"{folder} is in format {number}, and this harness reads up to {FORMAT}. Upgrade it.")
    try:
        if _is_too_large(content):
            raise ValueError(f"it holds more than the limit of {MAX_VALUES:,} values")
        fields = files.parse_json(content)
    except ValueError as problem:
        raise Damaged(f"{NAME} cannot be read: {problem}") from None
    if not _is_sealed(content):
        raise Damaged(f"{NAME} does not match its checksum")
    try:
        fields.setdefault("frozen", {})
        fields["notes"] = Notes.of(fields["notes"])
        return Manifest(**{one.name: fields[one.name] for one in dataclasses.fields(Manifest)})
    except (KeyError, TypeError) as problem:
        raise Damaged(f"{NAME} lacks {problem}") from None


def _is_too_large(content: bytes) -> bool:
    return len(content) > MAX_BYTES or sum(map(content.count, (b",", b"[", b"{"))) > MAX_VALUES


def _is_sealed(content: bytes) -> bool:
    seal = _SEAL.search(content)
    if seal is None:
        return False
    return xxhash.xxh3_128_hexdigest(content.replace(seal[1], _BLANK, 1)).encode() == seal[1]


def _is_flipped(content: bytes, number: int) -> bool:
    """Whether a format number that looks newer is our own with one bit flipped."""
    original = content.replace(b'"format": %d' % number, b'"format": %d' % FORMAT, 1)
    return number < 10 and (number ^ FORMAT).bit_count() == 1 and _is_sealed(original)


def verify(folder: Path) -> Manifest:
    """The manifest of a checkpoint whose every byte is as it was written."""
    manifest = read(folder)
    for name, expected in manifest.files.items():
        path = folder / Path(name).name
        try:
            if (size := path.stat().st_size) != expected["bytes"]:
                raise Damaged(f"{name} has {size:,} bytes instead of {expected['bytes']:,}, as in {NAME}")
            if checksum(path) != expected:
                raise Damaged(f"{name} does not match its checksum in {NAME}")
        except FileNotFoundError:
            raise Damaged(f"{name} is missing") from None
        except PermissionError as problem:
            raise InputError(f"Cannot read {path}: {problem.strerror}. Correct its permissions.") from None
        except OSError as problem:
            raise Damaged(f"{name} cannot be read: {problem}") from None
    return manifest
