"""Put mirrored runs through seeded random sequences of training, kills, changes of machine and damage.

After each command, what both copies hold is compared with what they held before. Exits 1 if anything was lost. A seed
fixes a sequence's actions, though not the very moment at which a kill lands. Needs Linux.
"""

import argparse
import collections
import contextlib
import ctypes
import io
import json
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import copies
import torch

import harness
from harness import Run

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import servers

EVERY, KEEP_LAST, KEEP_EVERY = 3, 2, 12
LONGEST = 80  # steps, which no sequence exceeds
ENDINGS = ["finish"] * 3 + ["SIGTERM", "kill", "kill", "kill once sent", "kill once sent", "kill early", "refusal"]
USERS_FILES = {"notes.txt": b"mine", "checkpoints/notes.txt": b"mine too"}
USERS_OBJECTS = {"notes.txt": b"mine", "parts/0.csv": b"1,2", "records/2023.json": b"{}"}
GROWING_LOGS = ("attempts.jsonl", "code/", "tensorboard/", "set-aside/rows-")


def validation_loss(step):
    return random.Random(step).random()


def train(folder, mirror, has_frozen, steps, at_start, after_step):
    """Train a tiny model, whose batches are random, until the run has so many steps."""
    keeping = {"every_steps": EVERY, "every_seconds": None, "keep_last": KEEP_LAST, "keep_every": KEEP_EVERY}
    with Run(folder, mirror=mirror, progress=False, **keeping) as run:
        model = torch.nn.Linear(4, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
        if has_frozen:  # enough to be stored apart, as stripes
            model.table = torch.nn.Parameter(torch.arange(2.0**18), requires_grad=False)
        run.track(model=model, optimizer=optimizer)
        at_start(run, model)
        while run.step < steps:
            step = run.step + 1
            loss = (model(torch.randn(8, 4)) - 1).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.end_step(loss=loss, **({} if step % EVERY else {"val_loss": validation_loss(step)}))
            after_step(step, model)


class Reference:
    """The weights and losses of a run that nothing disturbs. Training it also imports all that a command needs."""

    def __init__(self, folder):
        self.weights = {}

        def note(step, model):
            self.weights[step] = model.weight.tolist()

        train(folder, None, False, LONGEST, lambda _, model: note(0, model), note)
        self.losses = copies.losses_in((folder / "metrics.jsonl").read_bytes())


class Lost(Exception):
    """The harness has lost something, or refused what it should have done."""


def require(holds, otherwise):
    if not holds:
        raise Lost(otherwise)


class Sequence:
    """One run, with its mirror and the folders of three machines."""

    def __init__(self, seed, home, store, reference, counts):
        self.draw = random.Random(seed)
        self.home, self.store, self.reference, self.counts = home, store, reference, counts
        self.machines = [copies.Folder(home / name / "run") for name in "abc"]
        self.folder = self.machines[0]
        self.has_frozen = self.draw.random() < 0.2
        self.steps = 0  # the run's length so far
        self.ancestors = {}  # for the seal of each checkpoint, the seals that training passed through on its way
        self.owed = {}  # the log that was damaged last, as it was, if the other copy has it
        self.story = []
        self.is_over = False

    def play(self):
        for name, content in USERS_OBJECTS.items():
            self.store.write(name, content)
        self.command(self.draw.choice(["finish", "SIGTERM", "kill once sent"]))
        for last in (False, False, True):
            actions = [self.damage] * self.draw.choice([0, 1, 1, 1, 2]) + [self.change_machine] * self.draw.randrange(2)
            self.draw.shuffle(actions)
            for action in actions:
                action()
            if not self.is_over:
                self.command("finish" if last else self.draw.choice(ENDINGS))

    def note(self, kind, detail=""):
        self.counts[kind] += 1
        self.story.append(f"{kind} {detail}")

    def change_machine(self):
        self.folder = self.draw.choice([machine for machine in self.machines if machine is not self.folder])
        self.owed = {}
        self.note("change of machine", self.folder.path.parent.name)

    def damage(self):
        """Remove, truncate or alter one file. Each kind of file is as likely as any other."""
        draw = random.Random(self.draw.random())  # so that later actions do not depend on which files there are
        local, mirror = copies.of_folder(self.folder), copies.of_mirror(self.store)
        own = [name for name in local.raw if name not in USERS_FILES and name != ".lock"]
        if own and draw.random() < 0.5:
            place, copy, names = self.folder, local, {name: [name] for name in own}
        else:
            place, copy = self.store, mirror
            names = {path: [f"parts/{part}" for part in parts] for path, parts in copies.parts_in_use(mirror).items()}
            names |= {name: [name] for name in mirror.raw if name.startswith("records/0")}
        kinds = collections.defaultdict(list)
        for path in sorted(path for path in names if copy.raw.keys() & set(names[path])):
            kinds[re.sub(r"^code/.*|stripe-|parity|frozen-\w+|\d", "", path)].append(path)
        if not kinds:
            return
        of_kind = kinds[draw.choice(sorted(kinds) + [kind for kind in kinds if re.search("step-|jsonl$", kind)])]
        path = draw.choice([of_kind[-1], draw.choice(of_kind)])  # the newest matters most
        name = draw.choice([name for name in names[path] if name in copy.raw])
        content = copy.raw[name]
        how = draw.choice(["remove", "truncate", "alter"]) if content else "remove"
        at = draw.randrange(len(content) or 1)
        if how == "remove":
            place.remove(name)
        elif how == "truncate":
            place.write(name, content[:at])
        else:
            place.write(name, content[:at] + bytes([content[at] ^ 1 << draw.randrange(7)]) + content[at + 1 :])
        is_in_both = path in local.files and local.files[path] == mirror.files.get(path)
        self.owed = {path: local.files[path]} if is_in_both and path.startswith(GROWING_LOGS) else {}
        self.note(f"{how} in the {'folder' if place is self.folder else 'mirror'}", f"{path} ({name}) at {at}")

    def command(self, ending):
        """Run the script on the current machine, and check what it has left."""
        self.steps += self.draw.randint(0 if ending == "finish" and self.steps else 4, 11)
        before = copies.of_folder(self.folder), copies.of_mirror(self.store)
        status, output, start = self.fork(ending, pause=self.draw.uniform(0, 0.5))
        after = copies.of_folder(self.folder), copies.of_mirror(self.store)
        self.note(ending, f"to {self.steps}, from {start and start['step']}: exit {status}\n{output}")
        self.learn_ancestors(start, after)
        require("Traceback" not in output, "there is a traceback")
        self.check_users_files(before, after)
        self.check_checkpoints(before, after, start)
        if start:
            self.check_start(before, start)
            self.check_rows(before, after[0], start["step"])
        if status in (1, 2) and not start:
            self.check_refusal(before, after, output, ending)
        elif status != -signal.SIGKILL:
            require(status == (128 + signal.SIGTERM if ending == "SIGTERM" else 0), f"it exited with {status}")
            self.check_mirror_is_up_to_date(*after, is_mended=ending == "finish")
        if ending == "finish" or start:
            self.owed = {}
        if after[0].listed and self.folder.path.exists():
            for name, content in USERS_FILES.items():
                self.folder.write(name, content)

    def fork(self, ending, pause):
        """Return the command's exit status, its output, and where it started, or None if it did not."""
        output, start = self.home / "output", self.home / "start"
        start.unlink(missing_ok=True)
        sys.stdout.flush()
        if not (pid := os.fork()):
            status = 70
            try:
                os.setsid()
                os.chdir(self.home)
                for descriptor in (1, 2):
                    os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND), descriptor)
                status = self.script(ending, pause, start)
            finally:
                sys.stdout.flush()
                os._exit(status)
        if ending == "kill early":  # while it looks at the mirror, or fetches from it
            time.sleep(0.1 + pause)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with contextlib.suppress(ChildProcessError):
            while True:  # until its workers are gone too
                os.waitpid(-pid, 0)
        if status == -signal.SIGKILL and isinstance(self.store, copies.Bucket):
            time.sleep(0.3)  # the server may still be at work on the last request
        text = output.read_text(errors="replace") if output.exists() else ""
        return status, text, json.loads(start.read_text()) if start.exists() else None

    def script(self, ending, pause, start):
        """Be the user's script, and return its exit status."""

        def at_start(run, model):
            if ending == "refusal":
                raise harness.InputError("This machine lacks the data.")
            resumed_from = copies.of_folder(self.folder).good
            step = run.step
            fields = {"step": step, "seal": resumed_from.get(step), "weights": model.weight.tolist()}
            start.with_suffix(".new").write_text(json.dumps(fields))
            start.with_suffix(".new").rename(start)

        def after_step(step, _):
            if ending == "SIGTERM" and step == self.steps - 2:
                os.killpg(0, signal.SIGTERM)
            if ending.startswith("kill") and step == self.steps - 1:
                if ending == "kill once sent":
                    self.wait_until_sent(step - step % EVERY)
                time.sleep(pause * (0.1 if ending == "kill once sent" else 1))
                os.killpg(0, signal.SIGKILL)

        try:
            train(self.folder.path, self.store.url, self.has_frozen, self.steps, at_start, after_step)
        except (harness.InputError, harness.RunError) as refusal:
            print(refusal)
            return refusal.status
        except SystemExit as stop:
            return stop.code
        except BaseException:
            traceback.print_exc()
            return 70
        return 0

    def wait_until_sent(self, step):
        for _ in range(250):
            with contextlib.suppress(OSError, ValueError, TypeError):
                if json.loads((self.folder.path / ".mirror.json").read_text())["step"] >= step:
                    return
            time.sleep(0.02)

    # The oracle

    def learn_ancestors(self, start, after):
        passed = set()
        if start and start["seal"] in self.ancestors:
            passed = {start["seal"], *self.ancestors[start["seal"]]}
        for _, seal in sorted({*after[0].good.items(), *after[1].good.items()}):
            if seal not in self.ancestors:
                self.ancestors[seal] = set(passed)
                passed.add(seal)

    def have_diverged(self, local, mirror):
        first, second = local.newest_seal(), mirror.newest_seal()
        if not (first and second) or first == second:
            return False
        return first not in self.ancestors[second] and second not in self.ancestors[first]

    def check_users_files(self, before, after):
        for names, old, new in zip((USERS_FILES, USERS_OBJECTS), before, after, strict=True):
            for name in names:
                require(new.raw.get(name) == old.raw.get(name), f"the user's {name} is gone or changed")

    def check_start(self, before, start):
        newest = max([*before[0].good, *before[1].good], default=0)
        require(start["step"] >= newest, f"it resumed from step {start['step']}, and step {newest} was good")
        require(start["weights"] == self.reference.weights[start["step"]], "it resumed with other weights")
        self.counts["resume from the mirror's checkpoint"] += start["step"] > max(before[0].good, default=0)

    def check_checkpoints(self, before, after, start):
        """A good checkpoint may go only if retention has no more use for it."""
        reached = max(after[0].listed | after[1].listed, default=0)
        best = min(range(EVERY, reached + 1, EVERY), key=validation_loss, default=None)

        def is_kept(step, others):
            return step % KEEP_EVERY == 0 or step == best or sum(other > step for other in others) < KEEP_LAST

        if self.have_diverged(*before) and start:  # one branch has been set aside, as the newest was taken
            return
        for step in before[1].good.keys() - after[1].good.keys():
            require(not is_kept(step, after[1].good), f"the mirror has lost its good step {step}")
        for step in before[0].good.keys() - after[0].good.keys():
            require(not is_kept(step, after[0].listed), f"the folder has lost its good step {step}")

    def check_rows(self, before, local, start_step):
        """Every true row of either copy is on the curve, or was set aside because its step is trained again."""
        # The very lines that another machine has rolled back do not belong on the curve, whatever their values.
        rolled_back = b"".join(content for name, content in before[1].files.items() if "set-aside/rows-" in name)
        lines = set(before[0].files.get("metrics.jsonl", b"").splitlines(True)) - set(rolled_back.splitlines(True))
        standing = copies.losses_in(b"".join(line for line in lines if line.endswith(b"\n")))
        true_rows = (standing | before[1].losses) & self.reference.losses
        missing = {step for step, _ in true_rows - local.losses if step <= start_step}
        require(not missing, f"the curve lacks the rows of steps {sorted(missing)}")
        set_aside = [copies.losses_in(content) for name, content in local.files.items() if "set-aside/" in name]
        missing = (before[0].losses & self.reference.losses).difference(local.losses, *set_aside)
        require(not missing, f"the folder has lost the rows {sorted(missing)}")
        new_rows = {row for row in local.losses - before[0].losses if start_step < row[0] <= self.steps}
        require(new_rows <= self.reference.losses | self.damaged_rows(before[1]), "the new steps have other losses")

    def damaged_rows(self, mirror):
        parts = [mirror.raw.get(f"parts/{part}", b"") for part in copies.parts_in_use(mirror).get("metrics.jsonl", [])]
        return copies.losses_in(b"".join(parts))

    def check_refusal(self, before, after, output, ending):
        require(after[1].raw == before[1].raw, "a command that was refused has changed the mirror")
        if "This machine lacks the data" in output and ending == "refusal":
            return
        if not (before[0].good or before[1].good):
            self.note("refused, with no good checkpoint in either copy")
            self.is_over = True
        elif self.have_diverged(*before):
            self.note("refused, as the copies had diverged")
            require(after[0].good == before[0].good, "the folder was changed")
            self.folder.path.rename(self.folder.path.with_name(f"moved-{len(self.story)}"))  # the message's remedy
        else:
            raise Lost("it was refused, although there is a good checkpoint")

    def check_mirror_is_up_to_date(self, local, mirror, is_mended):
        require(mirror.newest_seal() == local.newest_seal() is not None, "the mirror lacks the newest checkpoint")
        require(mirror.record_files == 2, "the newest record has no second copy")
        lacking = local.losses & self.reference.losses - mirror.losses
        require(not lacking, f"the mirror lacks the rows {sorted(lacking)}")
        if not is_mended:  # after a stop signal, the older files wait for the next command
            return
        require(local.good.items() <= mirror.good.items(), "the mirror has not been mended")
        require(mirror.good.keys() & local.listed <= local.good.keys(), "the folder has not been mended")
        for path, content in self.owed.items():
            for copy in (local, mirror):
                require(copy.files.get(path, b"").startswith(content), f"{path} has not been mended")


@contextlib.contextmanager
def stores(kind, home):
    """Yield a function that makes the empty store for a seed."""
    if kind == "file":
        yield lambda seed: copies.Folder(home / str(seed) / "mirror")
        return
    import botocore.session

    minio = servers.Minio(home)
    try:
        os.environ.update(minio.start().environment)
        client = botocore.session.get_session().create_client("s3", "us-east-1", endpoint_url=minio.url)
        yield lambda seed: copies.Bucket(client, f"sequence-{seed}")
    finally:
        minio.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=100)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first sequence")
    parser.add_argument("--store", choices=["file", "minio"], default="file")
    parser.add_argument("--keep", type=Path, help="a folder into which the files of failed sequences are moved")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    child_subreaper = 36
    ctypes.CDLL(None).prctl(child_subreaper, 1)  # so that a killed command's workers can be waited for
    counts, failed = collections.Counter(), []
    with tempfile.TemporaryDirectory() as temporary, stores(arguments.store, Path(temporary)) as store_for:
        os.environ["TMPDIR"] = temporary
        with contextlib.redirect_stdout(io.StringIO()):
            reference = Reference(Path(temporary, "reference"))
        began = sum(os.times()[:4])
        for seed in range(arguments.first, arguments.first + arguments.sequences):
            (home := Path(temporary, str(seed))).mkdir()
            sequence = Sequence(seed, home, store_for(seed), reference, counts)
            try:
                sequence.play()
            except Lost as loss:
                failed.append(seed)
                print(f"Sequence {seed} failed: {loss}", *sequence.story, sep="\n  ", flush=True)
                if arguments.keep:
                    shutil.copytree(home, arguments.keep / str(seed), dirs_exist_ok=True)
            if isinstance(sequence.store, copies.Bucket):
                sequence.store.clear()
            shutil.rmtree(home)
        seconds = (sum(os.times()[:4]) - began) / arguments.sequences
    print(*(f"{count:6} {kind}" for kind, count in sorted(counts.items())), sep="\n")
    print(
        f"{arguments.sequences} sequences on {arguments.store}, {seconds:.1f} s of CPU each. Failed: {failed or 'none'}"
    )
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
