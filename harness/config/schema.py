"""The type, range and class of every setting. The defaults and their explanations are in conf/."""

from dataclasses import dataclass, field
from typing import Any

RECIPE = "recipe"  # what is trained: a change is refused on resume
LENGTH = "length"  # how long: may grow
NUMERICS = "numerics"  # how it is computed: may change, and the bits with it
OPERATIONS = "operations"  # everything that moves no bit


def setting(
    kind: str = RECIPE,
    *,
    least: float | None = None,
    above: float | None = None,
    below: float | None = None,
    among: tuple[Any, ...] = (),
) -> Any:
    return field(metadata={"class": kind, "least": least, "above": above, "below": below, "among": among})


def nested() -> Any:
    """A section of further settings."""
    return field()


@dataclass
class RunConfig:
    root: str = setting(OPERATIONS)
    dir: str | None = setting(OPERATIONS)
    sweep: dict[str, Any] | None = setting(OPERATIONS)


@dataclass
class TrainerConfig:
    epochs: int = setting(LENGTH, least=1)
    max_steps: int | None = setting(LENGTH, least=1)
    stop_at: int | None = setting(OPERATIONS, least=0)
    clip_norm: float | None = setting(above=0)
    ema: float | None = setting(above=0, below=1)
    micro_batches: int = setting(NUMERICS, least=1)
    threads: int | None = setting(NUMERICS, least=1, below=4096)
    channels_last: bool = setting(NUMERICS)
    compile: bool = setting(NUMERICS)
    deterministic: bool = setting(NUMERICS)


@dataclass
class CheckpointConfig:
    every_steps: int | None = setting(OPERATIONS, least=1)
    every_seconds: float | None = setting(OPERATIONS, above=0)
    keep_last: int = setting(OPERATIONS, least=1)
    keep_every: int | None = setting(OPERATIONS, least=1)
    keep_best: int = setting(OPERATIONS, least=0)


@dataclass
class EvalConfig:
    every_steps: int | None = setting(OPERATIONS, least=1)
    monitor: str | None = setting(OPERATIONS)
    mode: str | None = setting(OPERATIONS, among=("min", "max"))
    test: bool = setting(OPERATIONS)


@dataclass
class LogConfig:
    progress: bool = setting(OPERATIONS)
    tensorboard: bool = setting(OPERATIONS)


@dataclass
class RecoveryConfig:
    enabled: bool = setting(OPERATIONS)
    max_restarts: int = setting(OPERATIONS, least=0)
    hang_seconds: float | None = setting(OPERATIONS, above=0)
    max_micro_batches: int | None = setting(OPERATIONS, least=1)
    fallback_device: str | None = setting(OPERATIONS)


@dataclass
class Config:
    name: str = setting(OPERATIONS)
    seed: int = setting(least=0)
    device: str = setting(NUMERICS)
    precision: str = setting(NUMERICS, among=("fp32", "bf16", "fp16"))
    ipex: bool = setting(NUMERICS)
    strategy: str = setting(NUMERICS, among=("single", "ddp", "fsdp"))
    resume: Any = setting(OPERATIONS)
    fork: str | None = setting()
    init_from: str | None = setting()
    init_skip: list[str] = setting()
    model: dict[str, Any] = setting()
    data: dict[str, Any] = setting()
    task: dict[str, Any] = setting()
    optimizer: dict[str, Any] = setting()
    scheduler: dict[str, Any] = setting()
    trainer: TrainerConfig = nested()
    checkpoint: CheckpointConfig = nested()
    eval: EvalConfig = nested()
    log: LogConfig = nested()
    recovery: RecoveryConfig = nested()
    run: RunConfig = nested()


@dataclass
class NoOptions:
    pass


@dataclass
class Imported:
    """A class or function of the user's. Any further keys are its arguments."""

    _target_: str = setting()


@dataclass
class Mlp:
    hidden: list[int] = setting(least=1)
    dropout: float = setting(least=0, below=1)
    batch_norm: bool = setting()


@dataclass
class ResNet50:
    stem: str = setting(among=("cifar", "imagenet"))
    outputs: int | None = setting(least=1)


@dataclass
class Gan:
    latent: int = setting(least=1)
    hidden: list[int] = setting(least=1)


@dataclass
class Classify:
    label_smoothing: float = setting(least=0, below=1)


@dataclass
class Data:
    batch_size: int = setting(least=1)
    drop_last: bool = setting()
    val_fraction: float = setting(least=0, below=1)
    root: str = setting(OPERATIONS)
    workers: int = setting(OPERATIONS, least=0)


@dataclass
class Synthetic(Data):
    samples: int = setting(least=1)
    val_samples: int = setting(least=0)
    inputs: int = setting(least=1)
    outputs: int = setting(least=1)
    targets: str = setting(among=("learnable", "noise"))


@dataclass
class Ring(Data):
    samples: int = setting(least=1)
    modes: int = setting(least=1)


@dataclass
class Images(Data):
    url: str = setting(OPERATIONS)
    size: int = setting(least=1)
    crop: int = setting(least=0)
    flip: bool = setting()
    mean: list[float] = setting()
    std: list[float] = setting(above=0)


@dataclass
class OwnData(Data):
    train: dict[str, Any] = setting()
    val: dict[str, Any] | None = setting()
    test: dict[str, Any] | None = setting()
    collate_fn: str | None = setting()


@dataclass
class Sgd:
    lr: float = setting(least=0)
    momentum: float = setting(least=0)
    dampening: float = setting(least=0)
    nesterov: bool = setting()
    weight_decay: float = setting(least=0)


@dataclass
class Adam:
    lr: float = setting(least=0)
    betas: list[float] = setting(least=0, below=1)
    eps: float = setting(least=0)
    weight_decay: float = setting(least=0)
    amsgrad: bool = setting()


@dataclass
class Constant:
    warmup_steps: int = setting(least=0)


@dataclass
class Cosine(Constant):
    min_factor: float = setting(least=0, below=1)


@dataclass
class MultiStep(Constant):
    milestones: list[int] = setting(least=1)
    gamma: float = setting(above=0)
    interval: str = setting(among=("step", "epoch"))


@dataclass
class OneCycle:
    pct_start: float = setting(above=0, below=1)
    div_factor: float = setting(above=0)
    final_div_factor: float = setting(above=0)
    anneal_strategy: str = setting(among=("cos", "linear"))
    cycle_momentum: bool = setting()


@dataclass
class Plateau:
    monitor: str = setting()
    mode: str | None = setting(among=("min", "max"))
    every_steps: int | None = setting(least=1)
    factor: float = setting(above=0, below=1)
    patience: int = setting(least=0)
    threshold: float = setting(least=0)
    cooldown: int = setting(least=0)
    min_lr: float = setting(least=0)


@dataclass
class OwnScheduler(Imported):
    interval: str = setting(among=("step", "epoch"))


# A built-in option names itself by `_kind_`. One without that key is the group's `custom`.
GROUPS: dict[str, dict[str, type]] = {
    "model": {"mlp": Mlp, "resnet20": NoOptions, "resnet50": ResNet50, "gan": Gan, "custom": Imported},
    "data": {"synthetic": Synthetic, "ring": Ring, "cifar10": Images, "fashion_mnist": Images, "custom": OwnData},
    "task": {"auto": NoOptions, "classify": Classify, "regress": NoOptions, "gan": NoOptions, "custom": Imported},
    "optimizer": {"sgd": Sgd, "adam": Adam, "adamw": Adam, "custom": Imported},
    "scheduler": {
        "constant": Constant,
        "cosine": Cosine,
        "multistep": MultiStep,
        "onecycle": OneCycle,
        "plateau": Plateau,
        "custom": OwnScheduler,
    },
}
