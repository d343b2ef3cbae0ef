"""These dataclasses list the settings of each option of `model`, `data`, `task`, `optimizer` and `scheduler`."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from harness.config.schema import (
    OPERATIONS,
    Count,
    Fraction,
    Interval,
    Mode,
    NonNegative,
    Number,
    Positive,
    PositiveFraction,
    Range,
    Section,
    Whole,
    setting,
)


@dataclass
class NoOptions(Section):
    """An option with this schema has no settings of its own."""


@dataclass
class Imported:
    """A group's `custom` option names the user's own code. Its further keys are not checked here."""

    _target_: str = setting()  # a class or function of the user's; any further keys are its arguments


@dataclass
class Mlp(Section):
    hidden: list[Count] = setting()  # the widths of the hidden layers
    dropout: Fraction = setting()  # the probability, after each hidden layer
    batch_norm: bool = setting()  # normalise each hidden layer


@dataclass
class ResNet50(Section):
    stem: Literal["cifar", "imagenet"] = setting()  # a 3x3 convolution, or 7x7 with max-pool
    outputs: Count | None = setting()  # the number of outputs; null is the number of classes


@dataclass
class Airbench(Section):
    widths: list[Count] = setting()  # the widths of the blocks, each of which halves the image
    views: Literal[1, 2, 6] = setting()  # how many views of an image evaluation averages
    whiten_on: Count | None = setting(default=None)  # how many training images, drawn at random, fit the whitening


@dataclass
class Torchvision(Section):
    name: str = setting()  # one of torchvision's classifiers
    weights: str | None = setting()  # DEFAULT, or another of its names for them; null is random


@dataclass
class Gan(Section):
    latent: Count = setting()  # the size of the generator's noise
    hidden: list[Count] = setting()  # the widths of both networks' hidden layers


@dataclass
class Classify(Section):
    label_smoothing: Fraction = setting()  # as in torch's cross_entropy


@dataclass
class Data(Section):
    """Every option of `data` has these settings."""

    batch_size: Count = setting()  # the samples in one update, over all ranks and micro-batches
    drop_last: bool = setting()  # leave out an epoch's short last batch
    val_fraction: Fraction = setting()  # the part of the training data that is held out for validation
    folds: Annotated[int, Range(ge=2)] | None = setting()  # how many folds a cross-validation has
    fold: Whole | None = setting()  # the fold that validates, in place of val_fraction
    sampler: Literal["shuffle", "balanced"] | dict[str, Any] = setting()  # or a sampler's `_target_`
    root: str = setting(OPERATIONS)  # the folder that holds the data
    workers: Whole = setting(OPERATIONS)  # loader processes


@dataclass
class Synthetic(Data):
    samples: Count = setting()  # how many there are for training
    val_samples: Whole = setting()  # how many there are for validation
    inputs: Count = setting()  # features in a sample
    outputs: Count = setting()  # values in a target
    targets: Literal["learnable", "noise"] = setting()  # a fixed random network's outputs, or standard normal


@dataclass
class Ring(Data):
    samples: Count = setting()  # points in all
    modes: Count = setting()  # clusters on the circle


@dataclass
class Images(Data):
    """These settings serve `data=cifar10` and `data=fashion_mnist`."""

    url: str = setting(OPERATIONS)  # where to download from
    size: Count = setting()  # images are resized to this
    crop: Whole = setting()  # shift each training image by up to this many pixels
    padding: Literal["zeros", "reflect"] = setting()  # what a shift brings into view
    flip: bool | Literal["alternate"] = setting()  # mirror half of the training images, or each in every other epoch
    mean: list[Number] = setting()  # subtracted from each channel
    std: list[Positive] = setting()  # each channel is then divided by this
    early_sizes: list[Count] = setting(default_factory=list)  # the size of the images in each of the first epochs


ImageSetting = Literal["size", "resize", "interpolation", "mean", "std"]
IMAGE_SETTINGS: tuple[str, ...] = get_args(ImageSetting)


@dataclass
class ImageFolder(Data):
    val_fraction: Fraction | None = setting()  # type: ignore[assignment]  # null is a tenth, unless there is a val/
    size: Count = setting()  # the side of the square that the model gets
    resize: Count | None = setting()  # evaluation resizes the shorter side to this before it cuts; null is `size`
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = setting()  # how images are resized
    preprocessing: Literal["auto", "settings", "model"] = setting()  # whose sizes, mean and std are used
    # These settings win over `preprocessing` even at their defaults.
    pinned: list[ImageSetting] = setting(OPERATIONS)
    min_area: Annotated[float, Range(gt=0, le=1)] = setting()  # a training crop covers at least this part of its image
    flip: bool = setting()  # mirror half of the training images
    color_jitter: Fraction = setting()  # vary brightness, contrast and saturation by up to this much
    rand_augment: Annotated[int, Range(ge=0, le=30)] = setting()  # RandAugment's magnitude
    erase: Fraction = setting()  # the probability that a patch is erased
    mixup: NonNegative = setting()  # MixUp's alpha; 0 turns it off
    cutmix: NonNegative = setting()  # CutMix's alpha; 0 turns it off
    mean: list[Number] = setting()  # subtracted from each channel
    std: list[Positive] = setting()  # each channel is then divided by this


@dataclass
class Csv(Data):
    path: str = setting()  # the file
    target: str = setting()  # the column to predict
    drop: list[str] = setting()  # columns to leave out
    categorical: list[str] = setting()  # columns whose numbers are categories
    missing: list[str | int] | None = setting()  # what stands for a missing value; null is NA, null, ? and the like
    date_order: Literal["dmy", "mdy"] | None = setting()  # what comes first in 01/02/2024; null detects it
    test_fraction: Fraction = setting()  # the part of the rows that is held out for the test
    encoding: str = setting(OPERATIONS)  # the file's text encoding
    decimal: Literal[".", ","] | None = setting(OPERATIONS)  # the decimal mark; null detects it


@dataclass
class OwnData(Data):
    """These settings serve `data=custom`, which builds the user's own datasets."""

    train: dict[str, Any] = setting()  # a Dataset's `_target_` and arguments
    val: dict[str, Any] | None = setting()  # the same, for validation
    test: dict[str, Any] | None = setting()  # the same, for the test
    collate_fn: str | dict[str, Any] | None = setting()  # from samples to a batch: a dotted name, or a `_target_`
    shuffle_window: Count | None = setting()  # how many of a stream's samples are shuffled together
    val_collate_fn: str | dict[str, Any] | None = setting()  # another for validation and the test


@dataclass
class Grouped(Section):
    """Every built-in optimizer can give groups of layers their own settings."""

    groups: dict[str, Any] | None = setting()  # by name: the layers to `match`, and their own settings


@dataclass
class Sgd(Grouped):
    lr: NonNegative = setting()  # the learning rate
    momentum: NonNegative = setting()  # the decay of the momentum buffer
    dampening: NonNegative = setting()  # the part of each gradient that the buffer leaves out
    nesterov: bool = setting()  # use Nesterov's momentum
    weight_decay: NonNegative = setting()  # the L2 penalty


@dataclass
class Adam(Grouped):
    lr: NonNegative = setting()  # the learning rate
    betas: list[Fraction] = setting()  # the decays of the gradient's first and second moments
    eps: NonNegative = setting()  # added to the denominator
    weight_decay: NonNegative = setting()  # an L2 penalty in adam, decoupled in adamw
    amsgrad: bool = setting()  # divide by the largest second moment so far


@dataclass
class Muon(Grouped):
    lr: NonNegative = setting()  # the learning rate
    momentum: Fraction = setting()  # the decay of Nesterov's momentum
    weight_decay: NonNegative = setting()  # applied to the weights, not the gradient
    orthogonalize: bool = setting()  # orthogonalize the updates to matrices and filters
    iterations: Count = setting()  # the number of Newton-Schulz iterations
    renormalize: bool = setting()  # give those weights rows of length 1, on average, before each update


@dataclass
class Constant(Section):
    warmup_steps: Whole = setting()  # the learning rate rises linearly over these


@dataclass
class Cosine(Constant):
    """These settings serve `scheduler=cosine` and `scheduler=linear`."""

    min_factor: Fraction = setting()  # the last learning rate, as a part of optimizer.lr


@dataclass
class MultiStep(Constant):
    milestones: list[Count] = setting()  # when the learning rate changes
    gamma: Positive = setting()  # it is multiplied by this at each milestone
    interval: Interval = setting()  # what the milestones count


@dataclass
class OneCycle(Section):
    pct_start: PositiveFraction = setting()  # the part of the run in which the learning rate rises
    div_factor: Positive = setting()  # it starts at optimizer.lr divided by this
    final_div_factor: Positive = setting()  # and ends at that start divided by this
    anneal_strategy: Literal["cos", "linear"] = setting()  # the shape of its rise and fall
    cycle_momentum: bool = setting()  # cycle the momentum against it


@dataclass
class Plateau(Section):
    monitor: str = setting()  # a validation metric, or train/loss
    mode: Mode | None = setting()  # where that metric is best
    every_steps: Count | None = setting()  # measure it this often, instead of after each epoch
    factor: PositiveFraction = setting()  # the learning rate is multiplied by this on a plateau
    patience: Whole = setting()  # measurements without improvement that are let pass
    threshold: NonNegative = setting()  # the relative change that counts as an improvement
    cooldown: Whole = setting()  # measurements that are ignored after a reduction
    min_lr: NonNegative = setting()  # the lowest learning rate


@dataclass
class OwnScheduler(Imported):
    interval: Interval = setting()  # how often its `step` is called


# A built-in option names itself by `_kind_`. One without that key is the group's `custom`.
GROUPS: dict[str, dict[str, type]] = {
    "model": {
        "mlp": Mlp,
        "resnet20": NoOptions,
        "resnet50": ResNet50,
        "airbench": Airbench,
        "torchvision": Torchvision,
        "gan": Gan,
        "custom": Imported,
    },
    "data": {
        "synthetic": Synthetic,
        "ring": Ring,
        "cifar10": Images,
        "fashion_mnist": Images,
        "image_folder": ImageFolder,
        "csv": Csv,
        "custom": OwnData,
    },
    "task": {
        "auto": NoOptions,
        "classify": Classify,
        "regress": NoOptions,
        "causal_lm": NoOptions,
        "gan": NoOptions,
        "custom": Imported,
    },
    "optimizer": {"sgd": Sgd, "adam": Adam, "adamw": Adam, "muon": Muon, "custom": Imported},
    "scheduler": {
        "constant": Constant,
        "cosine": Cosine,
        "linear": Cosine,
        "multistep": MultiStep,
        "onecycle": OneCycle,
        "plateau": Plateau,
        "custom": OwnScheduler,
    },
}
