"""Kill a mirrored run at random moments, and delete its folder each time. Needs MinIO, MLflow and Linux."""

import argparse
import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from chaos import RECIPE, outcome
from timing import HARNESS, last_record, quietly, wait_until

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import servers


def torment(train, run, kills, draw):
    """Start and kill the command again and again. Return what it was doing at the kills, and its furthest step."""
    moments = Counter()
    reached = 0
    for number in range(kills):
        with open(run.with_suffix(".log"), "w") as log:
            machine = subprocess.Popen(train, stdout=log, stderr=log, start_new_session=True)
        try:
            if draw.random() < 0.2:
                time.sleep(draw.uniform(2, 6))
            else:  # now and then for long enough that MLflow's client is up
                wait_until(lambda m=machine: m.poll() is not None or last_record(run / "metrics.jsonl"))
                time.sleep(draw.uniform(0, 8 if number % 5 == 4 else 1.5))
            if machine.poll() is not None:
                sys.exit(f"The command ended by itself:\n{Path(log.name).read_text()[-3000:]}")
        finally:
            os.killpg(machine.pid, signal.SIGKILL)
            machine.wait()
        moments[moment_of_kill(run, Path(log.name).read_text())] += 1
        reached = max(reached, last_record(run / "metrics.jsonl").get("step", 0))
        shutil.rmtree(run, ignore_errors=True)
    return moments, reached


def moment_of_kill(run, output):
    """Return what a killed command was doing, going by its output and by how far its mirror had got."""
    if "loss" not in output:
        return "starting or fetching"
    progress = run / ".mirror.json"
    sent = json.loads(progress.read_text())["step"] if progress.exists() else None
    is_behind = any(sent is None or int(path.name[5:]) > sent for path in run.glob("checkpoints/step-*"))
    return "uploading" if is_behind else "training"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary, contextlib.ExitStack() as stack:
        os.chdir(temporary)
        minio, mlflow = servers.Minio(temporary), servers.Mlflow(temporary)
        for server in (minio, mlflow):
            stack.callback(server.stop)
            server.start()
        os.environ.update(minio.environment, TMPDIR=temporary, MLFLOW_DISABLE_TELEMETRY="true")
        train = (*HARNESS, "train", *RECIPE, "device=cpu", "model.hidden=[512,512]", "data.batch_size=250")
        vanishing = [*train, "run.dir=killed", "run.mirror=s3://runs/a", f"log.mlflow={mlflow.url}"]
        moments, reached = torment(vanishing, Path("killed"), arguments.kills, random.Random(arguments.seed))
        for argv in (vanishing, [*train, "run.dir=straight"]):
            quietly(*argv, f"trainer.stop_at={reached + 50}")
        seams = Counter(
            seam["verdict"] for seam in json.loads(quietly(*HARNESS, "check", "s3://runs/a", "--json"))["seams"]
        )
        killed, straight = outcome(Path("killed")), outcome(Path("straight"))
        curve = [(row["step"], row["train/loss"]) for row in straight[0]]
        once = [mlflow.curve(run) for run in mlflow.runs("mlp")] == [curve]
    print(f"{arguments.kills} kills in {len(curve)} steps: {dict(moments)}\nseams: {dict(seams)}")
    print(
        f"bit-identical: {'yes' if killed == straight else 'NO'}, each step once in MLflow: {'yes' if once else 'NO'}"
    )
    return int(not (killed == straight and once))


if __name__ == "__main__":
    sys.exit(main())
