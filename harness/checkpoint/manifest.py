"""Write and read manifest.json, which says what a checkpoint holds and has the checksums that prove it."""

import dataclasses
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from harness.checkpoint import in_mirror, manifest_shape
from harness.checkpoint.notes import Notes
from harness.runtime import files
from harness.runtime.errors import InputError, RunError

UNSHARDED_FORMAT = 1
SHARDED_FORMAT = 2  # it has `shards`, and its tensors' checksums are sums over blocks
NEWEST_FORMAT = 2
NAME = "manifest.json"
UNSHARDED_FILE = "unsharded.safetensors"  # in format 2, for the tensors that every rank has whole
ALGORITHM = "xxh3_128"
MAX_BYTES = 64 << 20
MAX_VALUES = 4_000_000

# What lies under these keys of the state is restored, but is no part of any digest or comparison.
UNCOMPARED = "$uncompared"  # a pickle, or attributes that a state_dict leaves out
CLASS = "$class"  # the name and fields of a namedtuple, which earlier releases saved as a plain tuple

_SEAL = re.compile(rb'"checksum": "([0-9a-f]{32})"')  # the first one is the manifest's own
_FORMAT = re.compile(rb'\s*\{\s*"format":\s*(\d{1,9})\b')
_BLANK = b"0" * 32

LeafDigests = dict[str, str]  # for each value of a state, by its path: its JSON, or a tensor's checksum


class Damaged(Exception):
    """A checkpoint is not what was written. The text says where."""


class TooLarge(RunError):
    """The state has more outside its tensors than a manifest can hold."""


@dataclass(frozen=True)
class Manifest:
    """A Manifest is all of a checkpoint but its tensors' bytes: the position, the state, and checksums."""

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
    frozen: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)  # the folders of frozen tensors
    replaced: list[str] | None = None  # the paths at which the script has replaced an object that it tracked
    # Each item names `tensors`, and gives their `rows` as [rank, start, stop]. Only format 2 has it.
    shards: list[dict[str, Any]] | None = None

    @property
    def format(self) -> int:
        """Return the number of the format that the checkpoint is in."""
        return UNSHARDED_FORMAT if self.shards is None else SHARDED_FORMAT

    def leaves(self) -> LeafDigests:
        """Return a digest of each value in the saved state, by path."""
        return leaves(self.state, self.tensors)

    def only(self, kind: str, usual: str) -> str | None:
        """Return the name of the main entry of a kind: `usual`, or else the only one, not counting the EMA."""
        names = [name for name in self.kinds if self.kinds[name] == kind and (name != "ema" or usual == "ema")]
        if usual in names:
            return usual
        return names[0] if len(names) == 1 else None


def shard_file(rank: int) -> str:
    """Return the name of the file with a rank's rows, in format 2."""
    return f"shard-{rank:05}.safetensors"


def leaves(state: Mapping[str, Any], tensors: Mapping[str, Mapping[str, Any]]) -> LeafDigests:
    """Return each logical value of a state as text, by its path. Equal states have equal leaves."""
    texts = {}

    def visit(node: Any, path: str) -> None:
        if isinstance(node, dict) and "$tensor" in node:
            tensor = tensors[node["$tensor"]]
            texts[path] = f"{tensor['dtype']}{tensor['shape']} {tensor['checksum']}"
        elif isinstance(node, dict) and node:
            for key, item in node.items():
                if key in (UNCOMPARED, CLASS):
                    continue
                # The order of an optimizer's parameters means nothing, since their state goes by name.
                is_unordered = key == "params" and "/param_groups/" in path and isinstance(item, list)
                visit(sorted(item, key=str) if is_unordered else item, f"{path}/{key}")
        elif isinstance(node, list) and any(isinstance(item, dict | list) for item in node):
            for index, item in enumerate(node):
                visit(item, f"{path}/{index}")
        else:
            texts[path] = json.dumps(node)

    for name, entry in state.items():
        visit(entry, name)
    return texts


def differing_leaves(first: LeafDigests, second: LeafDigests) -> list[str]:
    """Return the paths whose values differ between two states, or that only one of them has."""
    return [path for path in {**first, **second} if first.get(path) != second.get(path)]


def digest(leaf_digests: LeafDigests) -> str:
    """Return one digest for a whole state."""
    return xxhash.xxh3_128_hexdigest(json.dumps(leaf_digests, sort_keys=True).encode())


def checksum(path: Path) -> dict[str, Any]:
    """Read a file, and return its entry for a manifest: its size and its checksum."""
    with open(path, "rb", buffering=0) as file:
        return checksum_of(file)


def checksum_of(file: BinaryIO) -> dict[str, Any]:
    """Read the rest of an open file, and return its size and its checksum."""
    hasher = xxhash.xxh3_128()
    size = 0
    block = memoryview(bytearray(1 << 18))
    while length := file.readinto(block):  # type: ignore[attr-defined]
        hasher.update(block[:length])
        size += length
    return {"bytes": size, "checksum": hasher.hexdigest()}


def encode(manifest: Manifest) -> bytes:
    """Return the content of manifest.json, with a checksum of that very content in it."""
    head = {"format": manifest.format, "algorithm": ALGORITHM, "checksum": _BLANK.decode()}
    fields = {**head, "digest": digest(manifest.leaves()), **vars(manifest), "notes": vars(manifest.notes)}
    for key in ("replaced", "shards"):
        if fields[key] is None:
            del fields[key]
    lines = ",\n".join(f' "{key}": {json.dumps(value)}' for key, value in fields.items())
    content = f"{{\n{lines}\n}}\n".encode()
    if _is_too_large(content):
        raise TooLarge(
            f"The state has over {MAX_BYTES >> 20} MiB, or {MAX_VALUES:,} values, outside tensors. Move them into some."
        )
    return content.replace(_BLANK, xxhash.xxh3_128_hexdigest(content).encode(), 1)


def read(folder: Path) -> Manifest:
    """Return a checkpoint's manifest, or raise Damaged if its own checksum fails. Other files are not looked at."""
    try:
        content = files.read_limited(folder / NAME, MAX_BYTES).replace(b"\r\n", b"\n")
    except FileNotFoundError:
        raise Damaged(f"{NAME} is missing") from None
    except PermissionError as problem:
        raise InputError(f"Cannot read {folder / NAME}: {problem.strerror}. Correct its permissions.") from None
    except (OSError, ValueError) as problem:
        raise Damaged(f"{NAME} cannot be read: {problem}") from None
    match = _FORMAT.match(content)
    number = int(match[1]) if match else UNSHARDED_FORMAT
    if number > NEWEST_FORMAT and not _is_flipped(content, number):
        raise InputError(f"{folder} is in format {number}, and this harness reads up to {NEWEST_FORMAT}. Upgrade it.")
    try:
        if _is_too_large(content):
            raise ValueError(f"it holds more than the limit of {MAX_VALUES:,} values")
        fields = files.parse_json(content)
    except ValueError as problem:
        raise Damaged(f"{NAME} cannot be read: {problem}") from None
    if not _is_sealed(content):
        raise Damaged(f"{NAME} does not match its checksum")
    wrong_keys = manifest_shape.wrong_keys(fields)
    if wrong_keys:
        raise Damaged(f"{NAME} has values of the wrong type: {', '.join(wrong_keys)}")
    try:
        fields.setdefault("frozen", {})
        fields.setdefault("replaced", None)
        fields["shards"] = fields["shards"] if number == SHARDED_FORMAT else None
        fields["notes"] = Notes.of(fields["notes"])
        saved = Manifest(**{field.name: fields[field.name] for field in dataclasses.fields(Manifest)})
        _require_cover(saved)
    except (KeyError, TypeError) as problem:
        raise Damaged(f"{NAME} lacks {problem}") from None
    return saved


def _require_cover(saved: Manifest) -> None:
    """Raise Damaged unless the files of a sharded checkpoint are said to hold each row of each tensor once."""
    if saved.shards is None:
        return
    needed = {UNSHARDED_FILE, *(shard_file(span[0]) for group in saved.shards for span in group["rows"])}
    if unlisted := needed - saved.files.keys():
        raise Damaged(f"{NAME} has no checksum of {min(unlisted)}")
    for group in saved.shards:
        spans = [span[1:] for span in group["rows"]]
        for shape, name in {tuple(saved.tensors[name]["shape"]): name for name in group["tensors"]}.items():
            if fault := manifest_shape.fault_in_cover(spans, shape):
                raise Damaged(f"the shards of {name} {fault}")


def _is_too_large(content: bytes) -> bool:
    return len(content) > MAX_BYTES or sum(map(content.count, (b",", b"[", b"{"))) > MAX_VALUES


def _is_sealed(content: bytes) -> bool:
    """Return whether a manifest matches the checksum in it, which was taken with zeros in its own place."""
    seal = _SEAL.search(content)
    if seal is None:
        return False
    return xxhash.xxh3_128_hexdigest(content.replace(seal[1], _BLANK, 1)).encode() == seal[1]


def _is_flipped(content: bytes, number: int) -> bool:
    """Return whether a format number that looks newer is one of ours with one bit flipped."""
    return number < 10 and any(
        _is_sealed(content.replace(b'"format": %d' % number, b'"format": %d' % known, 1))
        for known in (UNSHARDED_FORMAT, SHARDED_FORMAT)
        if (number ^ known).bit_count() == 1
    )


def verify(folder: Path) -> Manifest:
    """Return a checkpoint's manifest if every byte of its files is as it was written, or else raise Damaged."""
    manifest = read(folder)
    verify_files(folder, manifest, manifest.files)
    return manifest


def noted(folder: Path, manifest: Manifest) -> in_mirror.Note:
    """Return the note of a checkpoint whose files are only in a mirror. Raise Damaged unless it names them all."""
    note = in_mirror.read(folder)
    if not note or note.files.keys() != manifest.files.keys():
        raise Damaged(f"{in_mirror.NAME} is damaged")
    return note


def verify_files(folder: Path, manifest: Manifest, names: Iterable[str]) -> None:
    """Raise Damaged unless every byte of the named files of a checkpoint is as it was written."""
    if in_mirror.applies(folder):
        url = noted(folder, manifest).url
        raise in_mirror.OnlyInMirror(f"The tensors of {folder} are only in the run's mirror. Name the run as {url}")
    for name in names:
        expected = manifest.files[name]
        path = folder / Path(name).name
        try:
            size = path.stat().st_size
            if size != expected["bytes"]:
                raise Damaged(f"{name} has {size:,} bytes instead of {expected['bytes']:,}, as in {NAME}")
            if checksum(path) != expected:
                raise Damaged(f"{name} does not match its checksum in {NAME}")
        except FileNotFoundError:
            raise Damaged(f"{name} is missing") from None
        except PermissionError as problem:
            raise InputError(f"Cannot read {path}: {problem.strerror}. Correct its permissions.") from None
        except OSError as problem:
            raise Damaged(f"{name} cannot be read: {problem}") from None
