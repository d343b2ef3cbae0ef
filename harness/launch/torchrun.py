"""This module is `train` as one of the ranks that torchrun started. torchrun's agent restarts them after a crash."""

import contextlib
import dataclasses
import faulthandler
import logging
import os
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path

import torch.distributed as dist

from harness.config.schema import Config
from harness.config.validate import validate
from harness.launch import process, saved_runs, single
from harness.launch.supervision.child import POLL_SECONDS, ending_before_overlap
from harness.launch.supervision.supervisor import Supervisor
from harness.launch.supervision.trainer_attempts import InProcessAttempts, warn_of_unused_remedies
from harness.record import code_record
from harness.record.ending import FINISHED, Ending, ending_of
from harness.record.folder import RunFolder, runs_under
from harness.run import hosts, provenance
from harness.runtime import console, signals
from harness.runtime import ranks as ranks_module
from harness.runtime.errors import HarnessError, InputError
from harness.runtime.heartbeat import FOREVER, Heartbeat, Watchdog

# The watchdog can tell slow work from a hang, and a collective's own timeout cannot. So that one is out of the way.
COLLECTIVE_TIMEOUT_SECONDS = 7 * 24 * 3600.0


def is_meant(config: Config) -> bool:
    """Return whether this process is to train as a rank of a group, and not as a single supervised process.

    Job launchers set RANK=0 and WORLD_SIZE=1 for a lone process too. That one is a rank only if its config asks.
    """
    wants_group = config.strategy != "single" or bool(config.trainer.virtual_ranks)
    return saved_runs.has_other_ranks() or (wants_group and saved_runs.can_join_ranks())


def train(config: Config, typed: Collection[str], interpolated: Collection[str]) -> Ending:
    """Join the other ranks, train the run that rank 0 chooses and opens, and return how that ended."""
    if config.trainer.virtual_ranks:  # they share the work themselves
        config = dataclasses.replace(config, strategy="ddp")
    if config.strategy == "single":
        raise InputError("Under torchrun, say how the ranks share the work: add strategy=ddp or strategy=fsdp.")
    signals.die_with_parent()  # a rank that outlived its agent would hold the lock
    faulthandler.enable()
    ranks = ranks_module.join(config.device, COLLECTIVE_TIMEOUT_SECONDS)
    heartbeat = Heartbeat()
    with contextlib.ExitStack() as stack:
        stack.enter_context(console.showing(logging.INFO if ranks.leads else logging.ERROR))
        if str(config.resume).lower() == "false" and int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
            console.warn("torchrun may restart the ranks, and each time they would start anew. Add resume=auto.")
        warn_of_unused_remedies(config)

        def choose() -> tuple[Config, RunFolder]:
            settled = single.with_forked_settings(_as_launched(config), typed, in_child=False)
            return single.choose_run(settled, typed, interpolated)

        def claim() -> bool:
            is_apart = bool(ranks.shard_mirror)
            unfinished = stack.enter_context(single.claimed(folder, settled, heartbeat, leave_shards=is_apart))
            if is_apart and folder.fork_source.exists():
                raise InputError(
                    f"fork_step puts the parent's state into {folder}, which not every rank can see. "
                    "Give fork the URL of a checkpoint that the parent's mirror has kept."
                )
            return unfinished

        try:
            settled, folder = ranks.on_rank0(choose)
            ranks = hosts.survey(folder, ranks, settled.run.mirror)
            unfinished = ranks.on_rank0(claim)
            visible = hosts.settle(folder, ranks)
        except HarnessError as problem:
            if ranks.leads:
                raise
            return ending_of(problem)  # rank 0 shows the message
        ending = FINISHED
        if unfinished:
            if config.recovery.enabled:
                watch = (heartbeat, config.recovery.hang_seconds, stack.close)
                threading.Thread(target=_exit_on_hang, args=watch, daemon=True).start()
            ending = Supervisor(InProcessAttempts(settled, visible, heartbeat, ranks)).run()
            heartbeat.patience = FOREVER  # the last upload may take any time
    if ending.state in ("finished", "stopped"):
        signals.handle_all(lambda *_: None)  # the agent ends the others as soon as one rank has left
        dist.destroy_process_group()
    return ending


def _as_launched(config: Config) -> Config:
    """Return the run's saved config and code if torchrun has restarted this command, and otherwise `config`.

    torchrun restarts the whole command, which would take up any file that was edited meanwhile.
    """
    if str(config.resume).lower() == "false":
        return config
    home = Path(saved_runs.named_run(config.resume) or config.run.dir or Path(config.run.root, config.name))
    launch = provenance.command()["launch"]
    for folder in runs_under(home.expanduser()):
        attempts = folder.history()
        if attempts and attempts[-1].origin.get("launch") == launch and code_record.is_whole(folder):
            saved = validate({**saved_runs.trainer_settings(folder), "resume": str(folder), "code": "recorded"})
            saved.trainer.stop_at = config.trainer.stop_at
            saved.trainer.max_time = config.trainer.max_time
            saved.trainer.profile = config.trainer.profile
            return saved
    return config


def _exit_on_hang(heartbeat: Heartbeat, hang_seconds: float | None, close_run: Callable[[], None]) -> None:
    """End this rank once it has made no progress for `hang_seconds`, so that the agent restarts the group.

    A run that has saved and stopped needs no restart. Then `close_run` completes its uploads, and the stop stands.
    """
    watchdog = Watchdog(heartbeat, hang_seconds)
    while not watchdog.too_long():
        time.sleep(POLL_SECONDS)
    if heartbeat.stopping.overlapping:
        stop = ending_before_overlap(heartbeat, "it hung")
        closed = process.reported(close_run)
        os._exit(closed.status or stop.status)
    console.error(f"Rank {os.environ['RANK']} has hung: no progress for {console.duration(watchdog.seconds)}.")
    faulthandler.dump_traceback()
    os._exit(1)
