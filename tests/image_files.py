"""Sixty random images, written in each form in which people keep CIFAR-10 and Fashion-MNIST."""

import gzip
import pickle
import shutil
import struct
import tarfile

import numpy as np
from PIL import Image

from harness.data.builtin import cifar10

PIXELS = np.random.RandomState(0).randint(256, size=(60, 32, 32, 3)).astype(np.uint8)
LABELS = np.concatenate([np.repeat(np.arange(10), 5), np.arange(10)])
BATCHES = dict(zip([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"], np.split(np.arange(60), 6), strict=True))
NOWHERE = "file:///nowhere"


def planes(indices):
    return PIXELS[indices].transpose(0, 3, 1, 2).reshape(len(indices), -1)


def as_batches(root):
    (folder := root / "cifar-10-batches-py").mkdir(parents=True)
    for name, indices in BATCHES.items():
        (folder / name).write_bytes(pickle.dumps({b"data": planes(indices), b"labels": LABELS[indices].tolist()}, 2))
    return folder


def as_binary(root):
    (folder := root / "cifar-10-batches-bin").mkdir(parents=True)
    for name, indices in BATCHES.items():
        (folder / f"{name}.bin").write_bytes(np.hstack([LABELS[indices, None], planes(indices)]).astype("u1").tobytes())
    return folder


def as_archive(root):
    folder = as_batches(root)
    with tarfile.open(root / cifar10.ARCHIVE, "w:gz") as archive:
        archive.add(folder, folder.name)
    shutil.rmtree(folder)
    return root / cifar10.ARCHIVE


def as_images(root):
    for index, (pixels, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        path = root / "pictures" / ("train" if index < 50 else "test") / f"class {label}" / f"{index:02}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    return root / "pictures"


def as_idx(root):
    root.mkdir()
    for name, indices in {"train": slice(50), "t10k": slice(50, 60)}.items():
        pixels, labels = PIXELS[indices, :28, :28, 0], LABELS[indices].astype("u1")
        images = struct.pack(">4I", 0x803, *pixels.shape) + pixels.tobytes()
        (root / f"{name}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (root / f"{name}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, len(labels)) + labels.tobytes())
    return root


def assert_is_the_data(found):
    assert np.array_equal(np.concatenate([found.train.pixels, found.test.pixels]), PIXELS)
    assert np.array_equal(np.concatenate([found.train.labels, found.test.labels]), LABELS)
