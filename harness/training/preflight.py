"""What the trainer settles before it touches a run: the device, the threads, the data and the length."""

import dataclasses
from typing import Any

import torch

from harness.checkpoint import store
from harness.config.schema import Config
from harness.config.settings import compare_flat, kind_of, override, settings_of, with_defaults
from harness.metrics import rows as metrics
from harness.metrics.best import monitored
from harness.run.attempt import Attempt
from harness.run.folder import RunFolder
from harness.run.options import RunOptions
from harness.runtime import capabilities, console, devices, faults, ipex
from harness.runtime.errors import InputError
from harness.runtime.heartbeat import Heartbeat
from harness.runtime.ranks import Ranks
from harness.training import schedules
from harness.training.schedules import Plan
from harness.training.splits import Splits


def device_for(config: Config, ranks: Ranks, heartbeat: Heartbeat) -> torch.device:
    try:  # after a crash, device=auto must not settle for the CPU because the GPU has gone
        device = devices.resolve(heartbeat.device.decode() or config.device, ranks.local_rank)
    except InputError:
        if heartbeat.device:
            raise faults.DeviceGone(f"{heartbeat.device.decode()} is no longer there") from None
        raise
    heartbeat.device = str(device).encode()
    devices.select(device)
    if config.ipex and (reason := ipex.why_unusable(device)):
        raise InputError(f"ipex=true cannot work: {reason}\nTo go on without it, add ipex=false.")
    if config.recovery.fallback_device:
        try:
            devices.resolve(config.recovery.fallback_device)
        except InputError as problem:
            raise InputError(f"Correct recovery.fallback_device: {str(problem).splitlines()[0]}") from None
    return device


def with_precision(config: Config, device: torch.device) -> Config:
    """The config with the precision that this attempt trains in."""
    chosen: Any = capabilities.choose_precision(device, config.precision)
    if config.precision == "auto":
        chosen = "fp32" if config.ipex and chosen == "fp16" else chosen  # IPEX has no loss scaling
        console.say(f"precision=auto chooses {chosen}.")
    return dataclasses.replace(config, precision=chosen)


def threads_for(config: Config, folder: RunFolder, ranks: Ranks) -> int:
    """The thread count changes the bits, so a run keeps its own where the machine has the cores."""
    before = folder.numerics()
    kept = before.get("trainer.threads") if before.get("ranks") == ranks.size else None
    if kept and kept * ranks.local_size > devices.cores():
        kept = None
    return config.trainer.threads or kept or torch.get_num_threads()


def options(config: Config, precision: str, folder: RunFolder, heartbeat: Heartbeat, ranks: Ranks) -> RunOptions:
    numerics: dict[str, Any] = {"precision": precision, "ipex": config.ipex, "strategy": config.strategy}
    numerics["ranks"] = ranks.size
    for key in ("micro_batches", "channels_last", "compile"):
        numerics[f"trainer.{key}"] = getattr(config.trainer, key)
    how = folder.resume_command()
    if config.strategy != "single":
        how = how.replace("python", f"torchrun --nproc-per-node {ranks.local_size}", 1)
    return RunOptions(
        folder,
        settings_of(config),
        config.seed,
        config.checkpoint,
        config.log,
        config.eval.monitor,
        config.eval.mode,
        how,
        numerics,
        sharded=config.strategy == "fsdp",
        ranks=ranks,
        heartbeat=heartbeat,
    )


def check(config: Config, attempt: Attempt, plan: Plan, data: Splits) -> None:
    folder = attempt.options.folder
    if changed := compare_flat(attempt.notes.setdefault("data", data.fingerprint), data.fingerprint):
        raise InputError(
            f"The data is not what {folder} was trained on: {'; '.join(map(str, changed))}.\n"
            "Point data.root at the same data. To go on with this data in a new run: "
            + console.command("train", override("fork", str(folder)), override("data.root", config.data["root"]))
        )
    attempt.notes.update(optimizer=config.optimizer, scheduler=config.scheduler, seed=config.seed)
    if attempt.restored:
        _check_length(config, attempt, plan)
    elif plan.total <= attempt.step:
        raise InputError(
            f"The fork starts at step {attempt.step}, and the run would end at step {plan.total}. "
            "Raise trainer.epochs or trainer.max_steps."
        )
    if config.trainer.stop_at is not None and config.trainer.stop_at < attempt.step:
        raise InputError(f"trainer.stop_at={config.trainer.stop_at} is past: the run is at step {attempt.step}.")
    for setting, key in watched_scores(config).items():
        if "val" not in data.named:
            raise InputError(f"{setting}={key} needs validation data. Add data.val_fraction=0.1.")


def watched_scores(config: Config) -> dict[str, str]:
    """The validation scores that settings ask for."""
    watched = {"eval.monitor": monitored(config.eval.monitor)} if config.eval.monitor else {}
    if kind_of(config.scheduler) == "plateau" and not (key := schedules.plateau_monitor(config)).startswith("train/"):
        watched["scheduler.monitor"] = key
    return watched


def _check_length(config: Config, attempt: Attempt, plan: Plan) -> None:
    folder = attempt.options.folder
    old = with_defaults(folder.settings())["trainer"]
    before = max(attempt.step, Plan.of(old["epochs"], old["max_steps"], plan.batching, plan.origin).total)
    if before == plan.total:
        return
    key = "max_steps" if config.trainer.max_steps != old["max_steps"] else "epochs"
    was, wanted = (override(f"trainer.{key}", value) for value in (old[key], getattr(config.trainer, key)))
    if plan.total < before:
        raise InputError(
            f"{folder} is {before} steps long ({was}), and cannot shrink to {plan.total} ({wanted}). "
            f"Keep its length, and pause it with trainer.stop_at={plan.total} if you like."
        )
    reached = [row["step"] for row in metrics.last_rows(folder.metrics, 1)]
    reached += [attempt.step, *(one.end_step or 0 for one in folder.history())]
    if schedules.depends_on_length(config, max(reached)):
        source = store.path_of(folder.checkpoints, attempt.step)
        raise InputError(
            f"{folder} has {was}. With {wanted}, scheduler={kind_of(config.scheduler)} would change rates that "
            "are already used.\nTo go on under the longer schedule: "
            + console.command("train", override("fork", str(source)), wanted)
        )
