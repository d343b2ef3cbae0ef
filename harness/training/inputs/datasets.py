"""From `data.*` to the splits."""

import functools
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import default_collate

from harness.config import groups, schema
from harness.config.groups import GROUPS
from harness.config.settings import DATA_ROOT, kind_of, options_of
from harness.data import order, sources, streams
from harness.data.builtin import cache, cifar10, fashion_mnist, features, synthetic, tables
from harness.data.builtin.images import Images, ImageSet
from harness.runtime import console
from harness.runtime.errors import InputError
from harness.runtime.seeding import Seeder
from harness.training import targets
from harness.training.inputs.splits import Split, Splits
from harness.training.inputs.stream_splits import StreamSplit

KEPT: dict[tuple[str, str, str], tuple[ImageSet, str]] = {}  # by kind, root and URL: images, and their fingerprint

_READERS: dict[str, Any] = {"cifar10": cifar10, "fashion_mnist": fashion_mnist}


def load(config: schema.Config, device: torch.device, version: int) -> Splits:
    kind, seed = kind_of(config.data), config.seed
    options = GROUPS["data"][kind](**options_of(config.data))
    splits, fraction = Splits(kind, options.root, device, version), options.val_fraction
    if isinstance(options, groups.OwnData):
        _add_own(splits, options, seed)
    elif isinstance(options, groups.ImageFolder):
        _add_image_folder(splits, options, seed)
        fraction = 0.1 * ("val" not in splits.named) if fraction is None else fraction
    elif isinstance(options, groups.Csv):
        _add_table(splits, options, {"classify": True, "regress": False}.get(kind_of(config.task)))
        fraction = 0
    elif isinstance(options, groups.Images):
        _add_images(splits, options, seed)
    else:
        _add_generated(splits, options, seed)
    if options.workers and kind not in ("custom", "image_folder"):
        console.say(f"data.workers has no effect on data={kind}, which is batched on the device.")
    if fraction:
        if "val" in splits.named:
            key = {"custom": ", or add data.val._target_=null", "synthetic": ", or add data.val_samples=0"}
            raise InputError(f"This data has a validation split already. Drop data.val_fraction{key.get(kind, '')}.")
        source = splits.train.source
        kept, held = order.hold_out(len(source), fraction, seed if version == 1 else 0, version > 1)
        splits.named.update(train=Split(source, kept), val=Split(splits.plain_source or source, held))
    return splits


def _add_image_folder(splits: Splits, options: groups.ImageFolder, seed: int) -> None:
    from harness.data.builtin import image_folder  # torchvision takes a while to import

    splits.classes, listed = image_folder.listed(root := Path(options.root).expanduser())

    def source(name: str, training: bool) -> sources.SampleSource:
        pictures = image_folder.Pictures(*listed[name], image_folder.transform(options, training))
        mixes = training and (options.mixup or options.cutmix)
        collate = image_folder.Mixing(options, len(splits.classes or ())) if mixes else None
        return sources.DatasetSource(pictures, seed, options.workers, collate, splits.device)

    for name, (paths, _) in listed.items():
        splits.add(name, source(name, training=name == "train"))
        names = "\n".join(Path(path).relative_to(root.absolute()).as_posix() for path in paths)
        splits.fingerprint[f"files in {name}/"] = f"{len(paths)} ({xxhash.xxh32_hexdigest(os.fsencode(names))})"
    splits.plain_source = source("train", training=False)


def _add_table(splits: Splits, options: groups.Csv, classify: bool | None) -> None:
    path = Path(options.path.replace(DATA_ROOT, options.root)).expanduser()
    table = tables.read(path, [options.target], options.encoding, options.decimal)
    if unknown := [name for name in (*options.drop, *options.categorical) if name not in table.columns]:
        raise InputError(f"{path} has no column {console.some(unknown)}. It has: {console.some(table.columns, 40)}.")
    if not (names := [name for name in table.columns if name not in (options.target, *options.drop)]):
        raise InputError(f"No column of {path} is left to predict from. Shorten data.drop.")
    rows = {"train": np.arange(len(table.rows))}
    for name, fraction in {"test": options.test_fraction, "val": options.val_fraction}.items():
        if fraction:
            kept, held = order.hold_out(len(rows["train"]), fraction, 0, False)
            rows.update({"train": rows["train"][kept], name: rows["train"][held]})
    splits.encoding = features.fit(table, names, options.categorical, rows["train"])
    inputs = features.inputs(table, splits.encoding)
    labels, splits.classes = features.targets(table, options.target, options.target in options.categorical or classify)
    if not splits.classes:
        quantities = labels.double().numpy()[rows["train"]]
        splits.target_scale = [float(quantities.mean()), float(quantities.std()) or 1.0]
    splits.fingerprint["content"] = features.fingerprint(table, splits.encoding, labels)
    source = sources.TensorSource(inputs.to(splits.device), labels.to(splits.device))
    splits.named.update({name: Split(source, chosen) for name, chosen in rows.items()})


def _add_generated(splits: Splits, options: Any, seed: int) -> None:
    if isinstance(options, groups.Ring):
        made = {"train": synthetic.ring(options, seed)}
    else:
        counts = {"train": options.samples, "val": options.val_samples}
        made = {name: synthetic.regression(options, seed, name, count) for name, count in counts.items() if count}
    splits.fingerprint["content"] = cache.fingerprint(one.numpy() for pair in made.values() for one in pair)
    for name, tensors in made.items():
        splits.add(name, sources.TensorSource(*(tensor.to(splits.device) for tensor in tensors)))


def _read_images(kind: str, root: str, url: str) -> tuple[ImageSet, str]:
    read = _READERS[kind].load(Path(root).expanduser(), url)
    parts = (one for one in (read.train, read.test) if one)
    return read, cache.fingerprint(array for one in parts for array in (one.pixels, one.labels))


def keep_images(config: schema.Config) -> None:
    """Read built-in images now, for the processes that are forked from this one."""
    if (kind := kind_of(config.data)) in _READERS and (
        key := (kind, config.data["root"], config.data["url"])
    ) not in KEPT:
        KEPT[key] = _read_images(*key)


def _add_images(splits: Splits, options: groups.Images, seed: int) -> None:
    key = splits.kind, options.root, options.url
    read, splits.fingerprint["content"] = KEPT.get(key) or _read_images(*key)
    found = {name: one for name, one in {"train": read.train, "test": read.test}.items() if one}
    classes = read.classes or _READERS[splits.kind].CLASSES
    splits.classes = classes[: 1 + max(int(one.labels.max()) for one in found.values())]
    for name, labelled in found.items():
        splits.add(name, Images(labelled, options, seed, splits.device))


def _add_own(splits: Splits, options: groups.OwnData, seed: int) -> None:
    collate = targets.function("data.collate_fn", options.collate_fn, options.root)
    for_evaluation = targets.function("data.val_collate_fn", options.val_collate_fn, options.root) or collate
    source = functools.partial(
        sources.of_dataset, seed=seed, workers=options.workers, device=splits.device, own_generators=splits.version > 1
    )
    for name, node in {"train": options.train, "val": options.val, "test": options.test}.items():
        if node and node.get("_target_"):
            Seeder(seed, "dataset", name).reseed()
            try:
                dataset = targets.build(f"data.{name}", node, options.root)
            except FileNotFoundError as problem:
                raise InputError(f"Cannot build data.{name}: {problem}. Check its path and data.root.") from None
            training = name == "train"
            if streams.is_stream(dataset):
                window, workers = options.shuffle_window if training else None, {"num_workers": options.workers}
                batching = (options.batch_size, (collate if training else for_evaluation) or default_collate, window)
                stream = streams.Stream(dataset, seed, *batching, training and options.drop_last, workers)
                splits.named[name] = StreamSplit(stream, splits.device)
                if not splits.named[name].starts_anew():
                    console.warn(
                        f"data.{name} gives other samples each time that it is read, so it cannot resume exactly. "
                        "Let its __iter__ start from the beginning, and draw from the global generators."
                    )
            else:
                splits.add(name, source(dataset, collate=collate if training else for_evaluation))
                if training and options.val_collate_fn:
                    splits.plain_source = source(dataset, collate=for_evaluation)
            splits.fingerprint[f"length of data.{name}"] = splits.named[name].length
            if isinstance(classes := getattr(dataset, "classes", None), list | tuple):
                splits.classes = splits.classes or list(map(str, classes))
        elif name == "train" or (node and node.keys() - {"_target_"}):
            raise InputError(f"data.{name} names no Dataset. Add data.{name}._target_=module.Name.")
    if options.shuffle_window and not splits.streams:
        raise InputError("data.shuffle_window is for streams, and data.train is shuffled whole. Drop it.")
    if splits.streams and (options.val_fraction or options.sampler != "shuffle"):
        raise InputError(
            "A stream has no indices for data.val_fraction or data.sampler. Use data.val, and data.shuffle_window."
        )
