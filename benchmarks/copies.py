"""Read and damage the two copies of a run without the harness's help, going by the documented formats alone."""

import contextlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

import xxhash


class Folder:
    """The files under a local folder: a run's, or a file:// mirror's."""

    def __init__(self, path):
        self.path = Path(path)
        self.url = self.path.as_uri()

    def read_all(self):
        """Return each file's content by its name. A live run's uploader may remove its own files meanwhile."""
        files = {}
        for folder, _, names in os.walk(self.path):  # unlike rglob, this passes over a folder that has just gone
            for path in (Path(folder, name) for name in names):
                with contextlib.suppress(FileNotFoundError):
                    files[path.relative_to(self.path).as_posix()] = path.read_bytes()
        return files

    def write(self, name, content):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_bytes(content)

    def remove(self, name):
        (self.path / name).unlink()


class Bucket:
    """The objects under a prefix in the bucket `runs`, through botocore, which survives a fork."""

    def __init__(self, client, prefix):
        self._client = client
        self._prefix = f"{prefix}/"
        self._cache = {}
        self.url = f"s3://runs/{prefix}"

    def read_all(self):
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket="runs", Prefix=self._prefix)
        entries = [entry for page in pages for entry in page.get("Contents", [])]
        for entry in entries:
            if entry["ETag"] not in self._cache:
                self._cache[entry["ETag"]] = self._client.get_object(Bucket="runs", Key=entry["Key"])["Body"].read()
        return {entry["Key"].removeprefix(self._prefix): self._cache[entry["ETag"]] for entry in entries}

    def write(self, name, content):
        self._client.put_object(Bucket="runs", Key=self._prefix + name, Body=content)

    def remove(self, name):
        self._client.delete_object(Bucket="runs", Key=self._prefix + name)

    def clear(self):
        keys = [{"Key": self._prefix + name} for name in self.read_all()]
        self._client.delete_objects(Bucket="runs", Delete={"Objects": keys})


@dataclass
class Copy:
    """One copy of a run, as it is at one moment."""

    raw: dict  # every file or object, by name
    files: dict  # the run's files. Those of a mirror are left out unless all their parts are sound
    listed: set  # the steps of its checkpoints, good or not
    record_files: int = 0  # how many sound files a mirror has of its newest record

    def __post_init__(self):
        seals = {step: _seal_if_good(self.files, step) for step in self.listed}
        self.good = {step: seal for step, seal in seals.items() if seal}  # the checkpoints that verify, by step
        self.losses = losses_in(self.files.get("metrics.jsonl", b""))

    def newest_seal(self):
        return self.good[max(self.good)] if self.good else None


def of_folder(folder):
    files = folder.read_all()
    return Copy(files, files, {int(path.name[5:]) for path in folder.path.glob("checkpoints/step-*")})


def of_mirror(store):
    objects = store.read_all()
    names = sorted(name for name in objects if re.fullmatch(r"records/\d{10}\.(json|backup)", name))
    sound = [name for name in names if _is_sound_record(objects[name])]
    if not sound:
        return Copy(objects, {}, set())
    record = json.loads(objects[sound[-1]])
    files = {}
    for path, parts in record["files"].items():
        contents = [objects.get(f"parts/{part}", b"") for part in parts]
        if all(map(str.endswith, parts, map(xxhash.xxh3_128_hexdigest, contents))):
            files[path] = b"".join(contents)
    newest = names[-1].partition(".")[0]
    return Copy(objects, files, set(map(int, record["checkpoints"])), sum(name.startswith(newest) for name in sound))


def parts_in_use(copy):
    """Return the names of the parts of each file in a mirror's newest sound record."""
    names = sorted(name for name in copy.raw if name.startswith("records/0") and _is_sound_record(copy.raw[name]))
    return json.loads(copy.raw[names[-1]])["files"] if names else {}


def losses_in(curve):
    """Return the (step, loss) pairs of the lines that can be read."""
    rows = map(_parsed, curve.split(b"\n")[:-1])
    return {(row["step"], row["train/loss"]) for row in rows if row.keys() >= {"step", "train/loss"}}


def _parsed(content):
    try:
        value = json.loads(content)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _is_sound_record(content):
    fields = _parsed(content)
    return fields.pop("checksum", None) == xxhash.xxh3_128_hexdigest(json.dumps(fields).encode())


def _seal_if_good(files, step):
    """Return the checksum of a checkpoint's manifest, if that and every file of the checkpoint verify."""
    folder = f"checkpoints/step-{step:08}"
    content = files.get(f"{folder}/manifest.json", b"")
    manifest = _parsed(content)
    seal = str(manifest.get("checksum"))
    if xxhash.xxh3_128_hexdigest(content.replace(seal.encode(), b"0" * 32, 1)) != seal:
        return None

    def count_damaged(inside, expected):
        checksums = {name: xxhash.xxh3_128_hexdigest(files.get(f"{inside}/{name}", b"")) for name in expected}
        return sum(checksums[name] != expected[name]["checksum"] for name in expected)

    if count_damaged(folder, manifest["files"]):
        return None
    if any(count_damaged(f"checkpoints/{name}", frozen["files"]) > 1 for name, frozen in manifest["frozen"].items()):
        return None
    return seal
