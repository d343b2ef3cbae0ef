"""This module settles and checks what a run needs before its first step: device, threads, data and length."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from harness.checkpoint import store
from harness.config.schema import Config
from harness.config.settings import compare_flat, kind_of, override, settings_of, with_defaults
from harness.data import signature
from harness.data.order import Batching
from harness.metrics import rows
from harness.metrics.best import monitored
from harness.models import airbench
from harness.record import recipe
from harness.record.folder import RunFolder
from harness.run.core import RunCore
from harness.run.options import Host, Monitor, Numerics, RunOptions
from harness.runtime import console
from harness.runtime.errors import InputError
from harness.runtime.hardware import capabilities, devices, faults, ipex
from harness.runtime.heartbeat import Heartbeat
from harness.runtime.ranks import Ranks
from harness.training import schedules
from harness.training.inputs.splits import Splits
from harness.training.schedules import Plan


def device_for(config: Config, ranks: Ranks, heartbeat: Heartbeat) -> torch.device:
    """Select the attempt's device, and check that the settings for IPEX and the fallback device can work."""
    try:  # after a crash, device=auto must not settle for the CPU because the GPU has gone
        device = devices.resolve(heartbeat.handover.device.decode() or config.device, ranks.local_rank)
    except InputError:
        if heartbeat.handover.device:
            raise faults.DeviceGone(f"{heartbeat.handover.device.decode()} is no longer there") from None
        raise
    heartbeat.handover.device = str(device).encode()
    devices.select(device)
    if config.ipex and (reason := ipex.why_unusable(device)):
        raise InputError(f"ipex=true cannot work: {reason}\nTo go on without it, add ipex=false.")
    if config.recovery.fallback_device:
        try:
            devices.resolve(config.recovery.fallback_device)
        except InputError as problem:
            raise InputError(f"Correct recovery.fallback_device: {str(problem).splitlines()[0]}") from None
    return device


def require_cuda_for_graph(config: Config, device: torch.device) -> None:
    """Refuse to train with `trainer.cuda_graph` on a device that has no CUDA graphs."""
    if config.trainer.cuda_graph and device.type != "cuda":
        raise InputError(f"trainer.cuda_graph needs a CUDA device, and this is {device}. Add trainer.cuda_graph=false.")


def with_precision(config: Config, device: torch.device) -> Config:
    """Return the config with the precision that this attempt trains in, which settles `precision=auto`."""
    chosen: Any = capabilities.choose_precision(device, config.precision)
    if config.precision == "auto":
        chosen = "fp32" if config.ipex and chosen == "fp16" else chosen  # IPEX has no loss scaling
        console.say(f"precision=auto chooses {chosen}.")
    return dataclasses.replace(config, precision=chosen)


def threads(config: Config, device: torch.device, before: Mapping[str, Any], ranks: Ranks) -> int | None:
    """Return the number of CPU threads to use, or None for PyTorch's default.

    The count changes the bits, so a run keeps the one in `before`, its earlier numerics, if the machine has the cores.
    """
    kept = before.get("trainer.threads")
    if config.trainer.virtual_ranks:  # PyTorch's own choice goes by the number of ranks
        return config.trainer.threads or kept or (1 if device == devices.CPU else None)
    if before.get("ranks") != ranks.size or (kept and kept * ranks.local_size > devices.cores()):
        kept = None
    return config.trainer.threads or kept


def options(
    config: Config, precision: str, device: torch.device, folder: RunFolder, heartbeat: Heartbeat, ranks: Ranks
) -> RunOptions:
    """Return the options with which the trainer opens its run, among them all settings that can change the bits."""
    numerics: dict[str, Any] = {"precision": precision, "ipex": config.ipex, "strategy": config.strategy}
    numerics["ranks"] = ranks.size
    if virtual := config.trainer.virtual_ranks:
        if ranks.size > virtual:
            raise InputError(
                f"trainer.virtual_ranks={virtual} cannot keep {ranks.size} ranks busy. Start at most that."
            )
        numerics.update(strategy="virtual", ranks=virtual)
    for key in ("micro_batches", "channels_last", "compile", "activation_checkpointing"):
        numerics[f"trainer.{key}"] = getattr(config.trainer, key)
    resume_command = folder.resume_command()
    if ranks.local_rank is not None:
        resume_command = resume_command.replace("python", f"torchrun --nproc-per-node {ranks.local_size}", 1)
    return RunOptions(
        folder,
        settings_of(config),
        Host(resume_command, data_remedy=_data_remedy(config)),
        config.checkpoint,
        config.log,
        Monitor(config.eval.monitor, config.eval.mode),
        Numerics(config.trainer.deterministic, threads(config, device, folder.numerics(), ranks), device, numerics),
        ranks,
        heartbeat,
        config.trainer.stop_at,
    )


def _data_remedy(config: Config) -> str | None:
    """Return how to get batches sooner. The other kinds of data are batched on the device, and need no workers."""
    if kind_of(config.data) not in ("custom", "image_folder"):
        return None
    return f"Raise data.workers, which is {config.data['workers']} and changes no bit"


def plan(config: Config, run: RunCore, batching: Batching, data: Splits) -> Plan:
    """Return the run's plan of steps, after checking that the data, the length and the settings suit the run."""
    run_plan = Plan.of(config.trainer.epochs, config.trainer.max_steps, batching, run.origin)
    if data.train.length is None:
        if not config.trainer.max_steps:
            raise InputError("data.train is a stream without __len__, so epochs give no length. Set trainer.max_steps.")
        run_plan = dataclasses.replace(run_plan, cursor=run.cursor)
    _check(config, run, run_plan, data)
    _check_early_sizes(config, run_plan)
    return run_plan


def _check(config: Config, run: RunCore, plan: Plan, data: Splits) -> None:
    """Refuse changed data, an impossible length, or settings that need a validation split which the data lacks.

    It also notes in the run the data's fingerprint, and the settings that a later fork compares its own with.
    """
    folder = run.options.folder
    run.notes.data = run.notes.data or data.fingerprint
    changed = list(map(str, compare_flat(run.notes.data, data.fingerprint))) or _changed_samples(run, data)
    if changed:
        raise InputError(
            f"The data is not what {folder} was trained on: {'; '.join(changed)}.\n"
            "Point data.root at the same data. To go on with this data in a new run: "
            + console.command("train", override("fork", str(folder)), override("data.root", config.data["root"]))
        )
    run.notes.optimizer = config.optimizer
    run.notes.scheduler = config.scheduler
    run.notes.seed = config.seed
    if run.resumed:
        _check_length(config, run, plan)
    elif plan.total <= run.step:
        raise InputError(
            f"The fork starts at step {run.step}, and the run would end at step {plan.total}. "
            "Raise trainer.epochs or trainer.max_steps."
        )
    if config.trainer.stop_at is not None and config.trainer.stop_at < run.step:
        raise InputError(f"trainer.stop_at={config.trainer.stop_at} is past: the run is at step {run.step}.")
    if config.eval.patience and "val" not in data.named:
        raise InputError("eval.patience needs validation data. Add data.val_fraction=0.1.")
    for setting, key in watched_metrics(config).items():
        if "val" not in data.named:
            raise InputError(f"{setting}={key} needs validation data. Add data.val_fraction=0.1.")


def _check_early_sizes(config: Config, plan: Plan) -> None:
    """Refuse `data.early_sizes` that the model cannot take, and warn if the run ends before it reaches `data.size`."""
    sizes = config.data.get("early_sizes")
    if not sizes:
        return
    model = kind_of(config.model)
    if model in ("mlp", "gan"):
        raise InputError(f"model={model} takes images of one size only. Set data.early_sizes=[].")
    if model == "airbench" and min(sizes) < (smallest := airbench.smallest_side(len(config.model["widths"]))):
        raise InputError(
            f"data.early_sizes has {min(sizes)}, and the blocks of model.widths need at least {smallest} px. Raise it."
        )
    if plan.epoch_at(plan.total - 1) < len(sizes):
        console.warn(
            f"The run ends within the {len(sizes)} epochs of data.early_sizes, so it never trains at "
            f"data.size={config.data['size']}, at which it is evaluated. Shorten that list, or train for longer."
        )


def _changed_samples(run: RunCore, data: Splits) -> list[str]:
    """Return a line for each split whose signed samples differ from the checkpoint's, and note the new signatures.

    Under another version of PyTorch a difference only breaks the seam, and nothing is returned.
    """
    before = run.notes.samples
    now = data.signatures()
    run.notes.samples = now
    names = [name for name in now if name in before and not all(map(signature.agree, before[name], now[name]))]
    changed = [f"data.{name} has other samples" for name in names]
    if run.options.folder.numerics().get("torch") == torch.__version__:
        return changed
    run.faults += changed  # perhaps only the augmentation draws in another way, so this does not stop the run
    return []


def watched_metrics(config: Config) -> dict[str, str]:
    """Return the validation metrics that the config relies on, by the setting that names each."""
    watched = {"eval.monitor": monitored(config.eval.monitor)} if config.eval.monitor else {}
    key = schedules.plateau_monitor(config.scheduler)
    if key and not key.startswith("train/"):
        watched["scheduler.monitor"] = key
    return watched


def _check_length(config: Config, run: RunCore, plan: Plan) -> None:
    """Refuse to shorten a resumed run, or to lengthen it if that would change learning rates that it has used."""
    folder = run.options.folder
    old = with_defaults(recipe.settings_of(folder))["trainer"]
    on_record = next((attempt.total_steps for attempt in reversed(folder.history()) if attempt.total_steps), None)
    before = max(run.step, on_record or Plan.of(old["epochs"], old["max_steps"], plan.batching, plan.origin).total)
    if before == plan.total:
        return
    key = "max_steps" if config.trainer.max_steps != old["max_steps"] else "epochs"
    was, wanted = (override(f"trainer.{key}", value) for value in (old[key], getattr(config.trainer, key)))
    if plan.total < before:
        raise InputError(
            f"{folder} is {before} steps long ({was}), and cannot shrink to {plan.total} ({wanted}). "
            f"Keep its length, and pause it with trainer.stop_at={plan.total} if you like."
        )
    reached = [row["step"] for row in rows.last_rows(folder.metrics, 1)]
    reached += [run.step, *(attempt.end_step or 0 for attempt in folder.history())]
    if schedules.depends_on_length(config.scheduler, max(reached)):
        source = store.path_of(folder.checkpoints, run.step)
        raise InputError(
            f"{folder} has {was}. With {wanted}, scheduler={kind_of(config.scheduler)} would change learning "
            "rates that are already used.\nTo go on under the longer schedule: "
            + console.command("train", override("fork", str(source)), wanted)
        )
