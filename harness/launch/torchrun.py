"""`train` as one rank among those that torchrun started. Its agent is the supervisor."""

import contextlib
import faulthandler
import logging
import os
import threading
import time
from collections.abc import Collection

import torch.distributed as dist

from harness.config.schema import Config
from harness.launch import process, single
from harness.run.ending import FINISHED, Ending, ending_of
from harness.run.folder import RunFolder
from harness.runtime import console, signals
from harness.runtime import ranks as ranks_module
from harness.runtime.errors import HarnessError, InputError
from harness.runtime.heartbeat import Heartbeat, Watchdog
from harness.training import trainer

WEEK = 7 * 24 * 3600.0


def train(config: Config, typed: Collection[str], interpolated: Collection[str]) -> Ending:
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
            settled = single.with_forked_settings(config, typed, in_child=False)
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


def _watch(heartbeat: Heartbeat, seconds: float | None) -> None:
    watchdog = Watchdog(heartbeat, seconds)
    while not watchdog.too_long():
        time.sleep(process.POLL_SECONDS)
    console.error(f"Rank {os.environ['RANK']} has hung: no progress for {console.duration(watchdog.seconds)}.")
    faulthandler.dump_traceback()
    os._exit(1)
