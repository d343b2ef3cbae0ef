"""`train` as one rank among those that torchrun started. Its agent is the supervisor."""

import contextlib
import dataclasses
import faulthandler
import logging
import os
import threading
import time
from collections.abc import Collection
from pathlib import Path

import torch.distributed as dist

from harness.config.schema import Config
from harness.config.validate import validate
from harness.launch import process, single
from harness.launch.saved_runs import named_run, trainer_settings
from harness.record import code_record
from harness.record.ending import FINISHED, Ending, ending_of
from harness.record.folder import RunFolder, runs_under
from harness.run import provenance
from harness.runtime import console, signals
from harness.runtime import ranks as ranks_module
from harness.runtime.errors import HarnessError, InputError
from harness.runtime.heartbeat import Heartbeat, Watchdog
from harness.training import trainer

WEEK = 7 * 24 * 3600.0


def train(config: Config, typed: Collection[str], interpolated: Collection[str]) -> Ending:
    if config.trainer.virtual_ranks:  # which share the work themselves
        config = dataclasses.replace(config, strategy="ddp")
    if config.strategy == "single":
        raise InputError("Under torchrun, say how the ranks share the work: add strategy=ddp or strategy=fsdp.")
    signals.die_with_parent()  # a rank that outlived its agent would hold the lock
    faulthandler.enable()
    # The watchdog below can tell slow work from a hang. A collective's own timeout cannot.
    ranks, heartbeat = ranks_module.join(config.device, WEEK), Heartbeat()
    with contextlib.ExitStack() as stack:
        stack.enter_context(console.showing(logging.INFO if ranks.leads else logging.ERROR))
        if str(config.resume).lower() == "false" and int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
            console.warn("torchrun may restart the ranks, and each time they would start anew. Add resume=auto.")
        single.unsupervised(config)

        def claim() -> tuple[Config, RunFolder, bool]:
            settled = single.with_forked_settings(_as_launched(config), typed, in_child=False)
            settled, folder = single.locate(settled, typed, interpolated)
            return settled, folder, stack.enter_context(single.claimed(folder, settled, heartbeat))

        try:
            settled, folder, unfinished = ranks.on_rank0(claim)
            if not all(ranks.gather(folder.is_run())):
                raise InputError(f"Not every rank can see {folder}. Put run.root on a shared file system.")
        except HarnessError as problem:
            if ranks.leads:
                raise
            return ending_of(problem)
        ending = FINISHED
        if unfinished:
            if config.recovery.enabled:
                threading.Thread(target=_watch, args=(heartbeat, config.recovery.hang_seconds), daemon=True).start()
            log = folder.log if ranks.leads else None
            ending = process.reported(lambda: trainer.train(settled, folder, heartbeat, ranks), log)
            heartbeat.patience = float("inf")
    if ending.state in ("finished", "stopped"):
        signals.handle_all(lambda *_: None)  # the agent ends the others as soon as one rank has left
        dist.destroy_process_group()
    return single.crash_shown(ending, folder)


def _as_launched(config: Config) -> Config:
    """torchrun restarts the whole command. Its run goes on with the config and code that it had, not with edits."""
    if str(config.resume).lower() == "false":
        return config
    home = Path(named_run(config.resume) or config.run.dir or Path(config.run.root, config.name)).expanduser()
    launch = provenance.command()["launch"]
    for folder in runs_under(home):
        if [one.origin.get("launch") for one in folder.history()[-1:]] == [launch] and code_record.is_whole(folder):
            saved = validate({**trainer_settings(folder), "resume": str(folder), "code": "recorded"})
            saved.trainer.stop_at, saved.trainer.max_time = config.trainer.stop_at, config.trainer.max_time
            return saved
    return config


def _watch(heartbeat: Heartbeat, seconds: float | None) -> None:
    watchdog = Watchdog(heartbeat, seconds)
    while not watchdog.too_long():
        time.sleep(process.POLL_SECONDS)
    console.error(f"Rank {os.environ['RANK']} has hung: no progress for {console.duration(watchdog.seconds)}.")
    faulthandler.dump_traceback()
    os._exit(1)
