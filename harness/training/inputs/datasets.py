"""This module loads the splits that `data.*` describes, whether built in or the user's own."""

import functools
import os
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch.utils.data import default_collate

from harness.config import groups, schema
from harness.config.groups import GROUPS
from harness.config.settings import kind_of, options_of
from harness.data import order, sources, streams
from harness.data.builtin import cache, cifar10, fashion_mnist, synthetic
from harness.data.builtin.images import Images, ImageSet
from harness.runtime import console
from harness.runtime.errors import InputError
from harness.runtime.seeding import Seeder
from harness.training import targets
from harness.training.inputs import folds, preprocessing, table_splits
from harness.training.inputs.description import CAREFUL_READING, Inherited, preprocessing_in
from harness.training.inputs.splits import Split, Splits
from harness.training.inputs.stream_splits import StreamSplit

# The images that `keep_images` has read and their fingerprint, by kind, root and URL.
KEPT: dict[tuple[str, str, str], tuple[ImageSet, str]] = {}

_READERS: dict[str, Any] = {"cifar10": cifar10, "fashion_mnist": fashion_mnist}


def load(config: schema.Config, device: torch.device, version: int, inherited: Inherited | None = None) -> Splits:
    """Load the config's data, with batches that arrive on `device`.

    `version` is the run's data_version. `inherited` is what a trained model has learnt of columns, classes and images.
    """
    kind = kind_of(config.data)
    options = GROUPS["data"][kind](**options_of(config.data))
    splits = Splits(kind, options.root, device, version)
    val_fraction = options.val_fraction
    if isinstance(options, groups.OwnData):
        _add_own(splits, options, config.seed)
    elif isinstance(options, groups.ImageFolder):
        _add_image_folder(splits, config, options, inherited)
        if val_fraction is None and "val" not in splits.named:
            val_fraction = 0.1
    elif isinstance(options, groups.Csv):
        classify = {"classify": True, "regress": False}.get(kind_of(config.task))
        table_splits.add(splits, options, classify, inherited)
        val_fraction = 0  # a table's rows are held out before its encoding is learnt
    elif isinstance(options, groups.Images):
        _add_images(splits, options, config.seed)
        splits.image = preprocessing_in(config.data)
    else:
        _add_generated(splits, options, config.seed)
    if inherited and kind not in ("csv", "image_folder"):
        _warn_of_other_classes(splits.classes, inherited)
    if options.workers and kind not in ("custom", "image_folder"):
        console.say(f"data.workers has no effect on data={kind}, which is batched on the device.")
    if options.folds and options.val_fraction:
        console.say(f"data.folds takes the place of data.val_fraction={options.val_fraction}.")
    if options.folds and kind != "csv":
        _hold_out_fold(splits, options.folds, options.fold)
    elif val_fraction:
        _hold_out_validation(splits, val_fraction, config.seed)
    return splits


def _require_no_validation(splits: Splits, setting: str) -> None:
    """Refuse a setting that would hold out validation samples, if the data brings its own."""
    if "val" in splits.named:
        remedies = {"custom": ", or add data.val._target_=null", "synthetic": ", or add data.val_samples=0"}
        remedy = remedies.get(splits.kind, "")
        raise InputError(f"This data has a validation split already. Drop {setting}{remedy}.")


def _hold_out_fold(splits: Splits, count: int, fold: int) -> None:
    """Move one of `count` folds of the training samples into a new validation split."""
    _require_no_validation(splits, "data.folds")
    kept, held = folds.of_training_split(splits, count, fold)
    source = splits.train.source
    splits.named.update(train=Split(source, kept), val=Split(splits.plain_source or source, held))


def _hold_out_validation(splits: Splits, fraction: float, seed: int) -> None:
    """Move a fraction of the training samples into a new validation split."""
    _require_no_validation(splits, "data.val_fraction")
    source = splits.train.source
    split_seed = seed if splits.version == 1 else 0  # since version 2, all seeds validate on the same samples
    kept, held = order.hold_out(len(source), fraction, split_seed, splits.version > 1)
    splits.named.update(train=Split(source, kept), val=Split(splits.plain_source or source, held))


def _warn_of_other_classes(classes: list[str] | None, inherited: Inherited) -> None:
    """Warn if data that numbers its classes itself gives a number to another class than the run did."""
    known = inherited.description.classes
    if classes and known and classes != known[: len(classes)] and not inherited.skips_layers:
        console.warn(
            f"This data's classes are {console.some(classes)}, and the run's were {console.some(known)}. "
            "They are matched by position, so give the data the run's classes in the run's order."
        )


def _add_image_folder(
    splits: Splits, config: schema.Config, options: groups.ImageFolder, inherited: Inherited | None
) -> None:
    """Add a split for each of train/, val/ and test/. Their fingerprint is a hash of the file names."""
    from harness.data.builtin import image_folder  # torchvision takes a while to import

    root = Path(options.root).expanduser()
    listings = image_folder.listings(root, all_formats=splits.version >= CAREFUL_READING)
    classes = list(listings["train"])
    if inherited:
        classes = inherited.classes_for(classes, root)
    listed = {name: image_folder.labelled(root / name, by_class, classes) for name, by_class in listings.items()}
    image = preprocessing.settled(config, splits.version, listed["train"][0], inherited)
    splits.classes = classes
    splits.image = image

    def source(name: str, training: bool) -> sources.SampleSource:
        transform = image_folder.transform(image, options if training else None)
        pictures = image_folder.Pictures(*listed[name], transform, image["ranges"])
        mixes = training and (options.mixup or options.cutmix)
        collate = image_folder.Mixing(options, len(classes)) if mixes else None
        return sources.DatasetSource(pictures, config.seed, options.workers, collate, splits.device)

    for name, (paths, _) in listed.items():
        splits.add(name, source(name, training=name == "train"))
        names = "\n".join(Path(path).relative_to(root.absolute()).as_posix() for path in paths)
        splits.fingerprint[f"files in {name}/"] = f"{len(paths)} ({xxhash.xxh32_hexdigest(os.fsencode(names))})"
    splits.plain_source = source("train", training=False)


def _add_generated(splits: Splits, options: Any, seed: int) -> None:
    """Add the splits of `data=ring` or `data=synthetic`."""
    if isinstance(options, groups.Ring):
        generated = {"train": synthetic.ring(options, seed)}
    else:
        counts = {"train": options.samples, "val": options.val_samples}
        generated = {name: synthetic.regression(options, seed, name, count) for name, count in counts.items() if count}
    splits.fingerprint["content"] = cache.fingerprint(tensor.numpy() for pair in generated.values() for tensor in pair)
    for name, tensors in generated.items():
        splits.add(name, sources.TensorSource(*(tensor.to(splits.device) for tensor in tensors)))


def _read_images(kind: str, root: str, url: str) -> tuple[ImageSet, str]:
    """Return a built-in set of images, and the fingerprint of its content."""
    images = _READERS[kind].load(Path(root).expanduser(), url)
    present = [split for split in (images.train, images.test) if split]
    return images, cache.fingerprint(array for split in present for array in (split.pixels, split.labels))


def keep_images(config: schema.Config) -> None:
    """Read the config's built-in images now, so that processes forked from this one need not."""
    kind = kind_of(config.data)
    if kind in _READERS:
        key = kind, config.data["root"], config.data["url"]
        if key not in KEPT:
            KEPT[key] = _read_images(*key)


def _add_images(splits: Splits, options: groups.Images, seed: int) -> None:
    """Add the splits of CIFAR-10 or Fashion-MNIST."""
    key = splits.kind, options.root, options.url
    images, splits.fingerprint["content"] = KEPT.get(key) or _read_images(*key)
    present = {name: split for name, split in {"train": images.train, "test": images.test}.items() if split}
    classes = images.classes or _READERS[splits.kind].CLASSES
    highest_label = max(int(split.labels.max()) for split in present.values())
    splits.classes = classes[: highest_label + 1]
    for name, split in present.items():
        splits.add(name, Images(split, options, seed, splits.device))


def _add_own(splits: Splits, options: groups.OwnData, seed: int) -> None:
    """Build the user's datasets and collate functions, and add a split for each dataset."""
    train_collate = targets.function("data.collate_fn", options.collate_fn, options.root)
    eval_collate = targets.function("data.val_collate_fn", options.val_collate_fn, options.root) or train_collate
    source = functools.partial(
        sources.of_dataset, seed=seed, workers=options.workers, device=splits.device, own_generators=splits.version > 1
    )
    for name, node in {"train": options.train, "val": options.val, "test": options.test}.items():
        dataset = _build_dataset(name, node, options.root, seed)
        if dataset is None:
            continue
        collate = train_collate if name == "train" else eval_collate
        if streams.is_stream(dataset):
            _add_stream(splits, name, dataset, collate, options, seed)
        else:
            splits.add(name, source(dataset, collate=collate))
            if name == "train" and options.val_collate_fn:
                splits.plain_source = source(dataset, collate=eval_collate)
        splits.fingerprint[f"length of data.{name}"] = splits.named[name].length
        classes = getattr(dataset, "classes", None)
        if isinstance(classes, list | tuple) and not splits.classes:
            splits.classes = list(map(str, classes))
    if options.shuffle_window and not splits.streams:
        raise InputError("data.shuffle_window is for streams, and data.train is shuffled whole. Drop it.")
    if splits.streams and (options.val_fraction or options.sampler != "shuffle"):
        raise InputError(
            "A stream has no indices for data.val_fraction or data.sampler. Use data.val, and data.shuffle_window."
        )


def _build_dataset(name: str, node: dict[str, Any] | None, root: str, seed: int) -> Any:
    """Build the user's dataset for one split. Return None if the split is optional and the config leaves it out."""
    if not node or not node.get("_target_"):
        has_arguments = node and node.keys() - {"_target_"}
        if name == "train" or has_arguments:
            raise InputError(f"data.{name} names no Dataset. Add data.{name}._target_=module.Name.")
        return None
    Seeder(seed, "dataset", name).reseed()
    try:
        dataset = targets.build(f"data.{name}", node, root)
    except FileNotFoundError as problem:
        raise InputError(f"Cannot build data.{name}: {problem}. Check its path and data.root.") from None
    if dataset is None:
        raise InputError(f"data.{name}._target_ gave None, which is no data set. Let it return one.")
    return dataset


def _add_stream(splits: Splits, name: str, dataset: Any, collate: Any, options: groups.OwnData, seed: int) -> None:
    """Add an iterable dataset as a split, and warn if it cannot be read twice with the same result."""
    training = name == "train"
    stream = streams.Stream(
        dataset,
        seed,
        options.batch_size,
        collate or default_collate,
        window=options.shuffle_window if training else None,
        drop_last=training and options.drop_last,
        workers={"num_workers": options.workers},
    )
    splits.named[name] = StreamSplit(stream, splits.device)
    if not splits.named[name].starts_anew():
        console.warn(
            f"data.{name} gives other samples each time that it is read, so it cannot resume exactly. "
            "Let its __iter__ start from the beginning, and draw from the global generators."
        )
