"""Measuring contenders in turn, and reading a run from outside."""

import json
import os
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

HARNESS = (sys.executable, "-m", "harness")


def interleaved(contenders, repeats):
    """Call each in turn, round after round, so that a noisy machine wrongs none of them."""
    results = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, measure in contenders.items():
            results[name].append(measure())
    return results


def take_turn(process):
    """Let a frozen process run until it freezes itself after its next step, and return the seconds that took."""
    began = time.perf_counter()
    os.kill(process.pid, signal.SIGCONT)
    change = os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED)
    if change.si_code != os.CLD_STOPPED:
        raise ChildProcessError(f"A contender ended during its turn, with the status or signal {change.si_status}.")
    return time.perf_counter() - began


def show(title, results, against):
    """Print medians, spread and ratios."""
    print(f"\n{title}")
    base = statistics.median(results[against])
    for name, values in results.items():
        middle, spread = statistics.median(values), f"({min(values):.4g} to {max(values):.4g})"
        print(f"  {name:36}{middle:10.4g}  {spread:24}{middle / base:7.2f}x", flush=True)


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def quietly(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.002)
    return result


def last_record(path):
    """The last whole line of a JSON log, or {}."""
    try:
        with open(path, "rb") as file:
            file.seek(max(0, file.seek(0, 2) - 4096))
            return json.loads(file.read().split(b"\n")[-2])
    except (OSError, IndexError, ValueError):
        return {}


def attempt_of(supervisor):
    """The id of the supervisor's forked child, if it has one just now. Linux only."""
    own = Path(f"/proc/{supervisor.pid}")
    for pid in (own / f"task/{supervisor.pid}/children").read_text().split():
        try:
            stacks = any("harness-stacks" in str(link.readlink()) for link in Path(f"/proc/{pid}/fd").iterdir())
        except OSError:
            continue
        if stacks:
            return int(pid)
    return None
