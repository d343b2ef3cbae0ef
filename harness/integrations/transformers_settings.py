"""These functions read a Trainer's arguments: they refuse what cannot be resumed exactly, and record the rest."""

import dataclasses
import enum
import json
from collections.abc import Iterator
from typing import Any

import transformers

from harness.integrations import transformers_private, versions
from harness.run.options import Monitor
from harness.runtime.errors import InputError
from harness.script import opening

OLDEST_TESTED = (5, 27)
NEWEST_TESTED = (5, 27)

# A resume would ignore a change to one of these, or lose its place in the data by it. So they are part of the recipe.
_RECIPE_ARGUMENTS = (
    "learning_rate",
    "lr_scheduler_type",
    "lr_scheduler_kwargs",
    "warmup_steps",
    "optim",
    "optim_args",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "max_grad_norm",
    "label_smoothing_factor",
    "neftune_noise_alpha",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "dataloader_drop_last",
    "train_sampling_strategy",
    "data_seed",
    "metric_for_best_model",
    "greater_is_better",
)
_DISTRIBUTED_TYPES = ("NO", "MULTI_CPU", "MULTI_GPU", "MULTI_XPU")


def require_supported(trainer: Any) -> None:
    """Raise InputError, naming each feature of this trainer with which a resume would not be exact."""
    versions.require_tested("transformers", transformers.__version__, OLDEST_TESTED, NEWEST_TESTED)
    problems = [*_unsupported_parallelism(trainer), *_unsupported_arguments(trainer), *_unsupported_objects(trainer)]
    if problems:
        raise InputError("\n".join(f"harness.attach does not support {problem}" for problem in problems))


def _unsupported_parallelism(trainer: Any) -> Iterator[str]:
    args = trainer.args
    kind = trainer.accelerator.distributed_type.value
    use_ddp = "Train in one process, or with DDP under torchrun."
    if trainer.is_deepspeed_enabled or args.deepspeed:
        yield f"DeepSpeed, which keeps the optimizer's state in files of its own. {use_ddp}"
    elif trainer.is_fsdp_enabled or trainer.is_fsdp_xla_enabled or args.fsdp:
        yield f"FSDP inside the Trainer of transformers. {use_ddp}"
    elif args.parallelism_config is not None or trainer.is_distributed_loading_by_transformers:
        yield f"tensor, context or sequence parallelism (parallelism_config), or a model sharded at loading. {use_ddp}"
    elif kind not in _DISTRIBUTED_TYPES:
        yield f"accelerate's distributed type {kind}. {use_ddp}"
    elif args.n_gpu > 1:
        yield f"DataParallel, which the Trainer uses when one process sees several GPUs. {use_ddp}"
    if args.world_size == 1:
        return
    has_statistics = any(getattr(module, "track_running_stats", False) for module in trainer.model.modules())
    if args.ddp_broadcast_buffers is False and has_statistics:
        yield "ddp_broadcast_buffers=False with BatchNorm, since only rank 0's statistics are saved. Leave it unset."
    if not trainer.accelerator.even_batches:
        yield "even_batches=False, with which the ranks end an epoch at different steps. Leave it unset."


def _unsupported_arguments(trainer: Any) -> Iterator[str]:
    args = trainer.args
    if args.auto_find_batch_size:
        yield "auto_find_batch_size, which may find another size at each start. Set the batch size yourself."
    if args.ignore_data_skip:
        yield "ignore_data_skip. Remove it: a resume goes to its place in the data without loading what came before."
    if args.enable_jit_checkpoint:
        yield "enable_jit_checkpoint. Remove it: an attached run saves on SIGTERM by itself."
    if not args.dataloader_in_order:
        yield "dataloader_in_order=False, with which the order of the batches depends on timing. Leave it unset."
    if trainer.accelerator.use_stateful_dataloader:
        yield "use_stateful_dataloader. Remove it: an attached run keeps the position in the data by itself."
    optimizer = _plain(args.optim)
    if "layerwise" in optimizer or "lomo" in optimizer:
        yield f"optim={optimizer}, which updates in the backward pass and hides its state. Choose another optimizer."


def _unsupported_objects(trainer: Any) -> Iterator[str]:
    cls = type(trainer)
    for method in transformers_private.LOOP_METHODS:
        if getattr(cls, method) is not getattr(transformers.Trainer, method):
            yield f"{cls.__name__}, which has a loop of its own in {method}. Use harness.Run in that loop."
    if transformers_private.keeps_generations(trainer):
        yield f"{cls.__name__}, which keeps generated samples from step to step. Use its own checkpoints."
    if getattr(trainer.model, "is_quantized", False):
        yield "a quantized model, whose weights cannot be restored in place. Load it without quantization_config."


def with_arguments(plan: opening.Plan, args: Any) -> opening.Plan:
    """Return the plan with the trainer's arguments in its recipe, and with its best metric unless one was given."""
    options = plan.options
    arguments = {name: _plain(getattr(args, name)) for name in _RECIPE_ARGUMENTS}
    recipe = {"args": json.loads(json.dumps(arguments, default=str)), **options.settings["recipe"]}
    monitor = options.monitor
    if monitor.metric is None and args.metric_for_best_model:
        mode = "max" if args.greater_is_better else "min"
        monitor = Monitor(f"val/{args.metric_for_best_model.removeprefix('eval_')}", monitor.mode or mode)
    settings = {**options.settings, "recipe": recipe, "eval": {"monitor": monitor.metric, "mode": monitor.mode}}
    return dataclasses.replace(plan, options=dataclasses.replace(options, settings=settings, monitor=monitor))


def numerics(trainer: Any) -> dict[str, Any]:
    """Return the arguments that change a step's bits and not the recipe, under the names of the built-in trainer."""
    precision = trainer.accelerator.mixed_precision
    return {
        "precision": "fp32" if precision == "no" else precision,
        "trainer.compile": bool(trainer.args.torch_compile),
    }


def _plain(argument: Any) -> Any:
    return argument.value if isinstance(argument, enum.Enum) else argument
