"""These dataclasses give the type, range, class and meaning of each general setting. The defaults are in conf/.

pydantic checks these dataclasses, but is not imported here: `status` and `--help` need them, and must start quickly.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

RECIPE = "recipe"  # what is trained: a change is refused on resume
LENGTH = "length"  # how long: may grow
NUMERICS = "numerics"  # how it is computed: may change, and the bits with it
OPERATIONS = "operations"  # everything that moves no bit


def setting(kind: str = RECIPE, **options: Any) -> Any:
    """Declare a setting. Its class, `kind`, decides whether it may change on a resume."""
    return field(metadata={"class": kind}, **options)


class Range:
    """This annotation limits a number, by pydantic's names `ge`, `gt`, `le` and `lt`, and refuses booleans."""

    def __init__(self, **limits: float) -> None:
        self.limits = limits

    def __get_pydantic_core_schema__(self, kind: type, handler: Any) -> Any:
        from pydantic_core import core_schema

        def number(value: Any) -> Any:
            if isinstance(value, bool):
                raise ValueError("pydantic would take true for 1")
            return float(value) if isinstance(value, str) and "e" in value else value  # 1e3 from ${oc.env:...}

        return core_schema.no_info_before_validator_function(number, handler(kind) | self.limits)


Count = Annotated[int, Range(ge=1)]
Whole = Annotated[int, Range(ge=0)]
Number = Annotated[float, Range()]
Positive = Annotated[float, Range(gt=0)]
NonNegative = Annotated[float, Range(ge=0)]
Fraction = Annotated[float, Range(ge=0, lt=1)]
PositiveFraction = Annotated[float, Range(gt=0, lt=1)]
Mode = Literal["min", "max"]
Interval = Literal["step", "epoch"]


@dataclass
class Section:
    """Every section of the config refuses unknown keys and numbers that are not finite."""

    __pydantic_config__: ClassVar[Any] = {"extra": "forbid", "allow_inf_nan": False, "coerce_numbers_to_str": True}


@dataclass
class RunConfig(Section):
    root: str = setting(OPERATIONS)  # new runs go to <root>/<name>/
    dir: str | None = setting(OPERATIONS)  # use exactly this folder instead
    sweep: dict[str, Any] | None = setting(OPERATIONS)  # the values that a sweep gave this job
    mirror: str | None = setting(OPERATIONS)  # the URL of a copy that outlives the machine
    data_version: Literal[1, 2, 3] = setting(OPERATIONS)  # which rules apply to reading, splitting and ordering data


@dataclass
class TrainerConfig(Section):
    epochs: Count = setting(LENGTH)  # passes over the training data
    max_steps: Count | None = setting(LENGTH)  # updates in all; wins over epochs
    stop_at: Whole | None = setting(OPERATIONS)  # pause at this step
    max_time: Positive | str | None = setting(OPERATIONS)  # pause before this much has passed
    freeze: list[str] = setting()  # the layers that are not trained
    train_only: list[str] = setting()  # if given, the only layers that are trained
    clip_norm: Positive | None = setting()  # the largest gradient norm
    ema: PositiveFraction | None = setting()  # the decay of a moving average of the weights
    eval_modules: Literal["keep", "train"] = setting()  # what becomes of modules that arrive in eval mode
    virtual_ranks: Count | None = setting()  # compute what this many ranks would, on any number of real ones
    micro_batches: Count = setting(NUMERICS)  # split each batch to save memory
    threads: Annotated[int, Range(ge=1, lt=4096)] | None = setting(NUMERICS)  # PyTorch's CPU threads
    channels_last: bool = setting(NUMERICS)  # the memory format, for models with 2-D convolutions
    compile: bool = setting(NUMERICS)  # use torch.compile
    deterministic: bool = setting(NUMERICS)  # use only kernels that repeat their bits
    meta_init: bool = setting(default=False)  # build the model without weights, and make them a module at a time
    activation_checkpointing: list[str] = setting(NUMERICS, default_factory=list)  # the blocks that backward runs again
    cuda_graph: bool = setting(OPERATIONS, default=False)  # replay the forward and backward passes as a CUDA graph
    profile: bool = setting(OPERATIONS, default=False)  # write a torch.profiler trace of a few steps


@dataclass
class CheckpointConfig(Section):
    every_steps: Count | None = setting(OPERATIONS)  # save at multiples of this step
    every_seconds: Positive | None = setting(OPERATIONS)  # also save when this many seconds have passed
    keep_last: Count = setting(OPERATIONS)  # how many of the newest are kept
    keep_every: Count | None = setting(OPERATIONS)  # also keep those at multiples of this step
    keep_best: Whole = setting(OPERATIONS)  # also keep this many of the best, by eval.monitor
    # Steps that are run past a clean stop, for the resume to repeat; 0 turns it off.
    overlap: Whole = setting(OPERATIONS, default=1)


@dataclass
class EvalConfig(Section):
    every_steps: Count | None = setting(OPERATIONS)  # evaluate this often; null is after each epoch
    monitor: str | None = setting(OPERATIONS)  # the metric that picks the best checkpoint
    mode: Mode | None = setting(OPERATIONS)  # where that metric is best
    test: bool = setting(OPERATIONS)  # evaluate on the test split too
    patience: Count | None = setting(LENGTH)  # finish after this many evaluations without a new best
    metrics: dict[str, Any] | None = setting(OPERATIONS)  # by name: the `_target_` and arguments of a metric object
    samples: bool = setting(OPERATIONS, default=True)  # log the pictures or text of a task that draws samples


@dataclass
class LogConfig(Section):
    progress: bool = setting(OPERATIONS)  # show progress in the terminal
    tensorboard: bool = setting(OPERATIONS)  # write event files
    mlflow: str | None = setting(OPERATIONS, default=None)  # an MLflow tracking URI
    wandb: str | None = setting(OPERATIONS, default=None)  # a Weights & Biases project


@dataclass
class RecoveryConfig(Section):
    enabled: bool = setting(OPERATIONS)  # train in a supervised process, which can be restarted
    max_restarts: Whole = setting(OPERATIONS)  # restarts in a row without a new checkpoint
    hang_seconds: Positive | None = setting(OPERATIONS)  # restart after this long without progress
    max_micro_batches: Count | None = setting(OPERATIONS)  # out of memory: double micro_batches up to this
    fallback_device: str | None = setting(OPERATIONS)  # where to go on when the device keeps failing


@dataclass
class Config(Section):
    """This is the whole config of the trainer, after it has been composed and checked."""

    name: str = setting(OPERATIONS)  # names the folder that holds this experiment's runs
    seed: Whole = setting()  # seeds the initial weights, the data order and all other randomness
    device: str = setting(NUMERICS)  # auto, or a torch device
    precision: Literal["fp32", "bf16", "fp16", "auto"] = setting(NUMERICS)  # the forward pass's type
    ipex: bool = setting(NUMERICS)  # apply Intel's ipex.optimize
    strategy: Literal["single", "ddp", "fsdp"] = setting(NUMERICS)  # how ranks share the work
    code: Literal["current", "recorded"] = setting(NUMERICS)  # which source a resume runs
    resume: Any = setting(OPERATIONS)  # false, true, auto, or a run's folder
    fork: str | None = setting()  # start from this checkpoint's whole state
    fork_step: Whole | None = setting()  # branch off at this step, kept or not
    init_from: str | None = setting()  # start from this checkpoint's weights
    init_skip: list[str] = setting()  # the layers that init_from leaves alone
    model: dict[str, Any] = setting()  # the network; this and the next four hold an option from groups.py
    data: dict[str, Any] = setting()  # the samples, and how they are batched
    task: dict[str, Any] = setting()  # the loss and the metrics
    optimizer: dict[str, Any] = setting()  # the update rule
    scheduler: dict[str, Any] = setting()  # the learning rate over time
    trainer: TrainerConfig = setting()  # the loop
    checkpoint: CheckpointConfig = setting()  # when to save, and what to keep
    eval: EvalConfig = setting()  # when to evaluate, and what counts as best
    log: LogConfig = setting()  # the views of metrics.jsonl
    recovery: RecoveryConfig = setting()  # what to do after a crash
    run: RunConfig = setting()  # where the run's folder goes
