"""Kill one run at random moments, and compare it with a run that was left alone. Linux only."""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from timing import HARNESS, attempt_of, last_record, quietly, wait_until

RECIPE = (
    *("model.hidden=[256,256]", "model.dropout=0.2", "model.batch_norm=true", "scheduler=cosine"),
    *("trainer.max_steps=10000000", "trainer.ema=0.99", "trainer.threads=1", "checkpoint.every_steps=20"),
    *("eval.every_steps=70", "recovery.max_restarts=1000", "resume=auto"),
)


def newest(run):
    return max((int(path.name[5:]) for path in run.glob("checkpoints/step-*")), default=0)


def torment(train, run, kills, draw):
    moments, supervisor = Counter(), None
    with open(run.with_suffix(".log"), "w") as log:
        try:
            for number in range(1, kills + 1):
                starting = supervisor is None
                supervisor = supervisor or subprocess.Popen(train, stdout=log, stderr=log)
                whole = number % 40 == 0 or (starting and draw.random() < 0.3)
                before, saved = last_record(run / "metrics.jsonl").get("attempt"), newest(run)
                if whole and starting:
                    time.sleep(draw.uniform(0, 3))
                else:
                    attempt = wait_until(lambda s=supervisor: s.poll() is not None or attempt_of(s))
                    if number % 2:  # let it make a checkpoint first, or the supervisor would back off for minutes
                        wait_until(lambda s=saved: newest(run) > s)
                    elif draw.random() < 0.5:  # otherwise, somewhere in start-up and restore
                        wait_until(lambda b=before: last_record(run / "metrics.jsonl").get("attempt") != b)
                    time.sleep(draw.uniform(0, 0.1))
                if supervisor.poll() is not None:
                    sys.exit(f"The supervisor ended by itself:\n{Path(log.name).read_text()[-3000:]}")
                if whole:
                    supervisor.kill(), supervisor.wait()
                    supervisor = None
                    moments["the supervisor"] += 1
                    continue
                stepping = last_record(run / "metrics.jsonl").get("attempt") != before
                saving = any(run.glob("checkpoints/.step-*"))
                os.kill(attempt, signal.SIGKILL)
                wait_until(lambda a=attempt: not Path(f"/proc/{a}").exists())
                moments["starting or restoring" if not stepping else "saving" if saving else "training"] += 1
        finally:
            if supervisor:
                supervisor.kill(), supervisor.wait()
    return moments


def outcome(run):
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    curve = [{key: value for key, value in row.items() if not key.startswith(("attempt", "work/"))} for row in rows]
    last = max(run.glob("checkpoints/step-*"))
    return curve, (last / "state.safetensors").read_bytes(), json.loads((last / "manifest.json").read_text())["state"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        killed, straight = Path(temporary, "killed"), Path(temporary, "straight")
        os.environ["TMPDIR"] = temporary
        train = (*HARNESS, "train", *RECIPE, f"device={arguments.device}")
        moments = torment([*train, f"run.dir={killed}"], killed, arguments.kills, random.Random(arguments.seed))
        steps = last_record(killed / "metrics.jsonl").get("step", 0) + 100
        for run in (killed, straight):
            quietly(*train, f"run.dir={run}", f"trainer.stop_at={steps}")
        seams = Counter(seam["verdict"] for seam in json.loads(quietly(*HARNESS, "check", killed, "--json"))["seams"])
        same, once = (
            outcome(killed) == outcome(straight),
            [row["step"] for row in outcome(killed)[0]] == [*range(1, steps + 1)],
        )
        damaged = len(list(killed.glob("set-aside/step-*")))
    print(f"{arguments.kills} kills in {steps} steps: {dict(moments)}")
    print(f"seams: {dict(seams)}, damaged checkpoints: {damaged}")
    print(f"bit-identical: {'yes' if same else 'NO'}, each step logged once: {'yes' if once else 'NO'}")
    return int(not (same and once) or damaged > 0)


if __name__ == "__main__":
    sys.exit(main())
