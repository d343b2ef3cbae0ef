"""What a resume does to a stream, in the harness and in torchdata's StatefulDataLoader."""

import contextlib
import tempfile

import datasets
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from harness import Run

SAMPLES, BATCH, STOP = 1000, 10, 37


class Interrupted(Exception):
    pass


def numbers():
    return datasets.Dataset.from_dict({"number": range(SAMPLES)}).to_iterable_dataset(num_shards=4)


def augmented(row):
    return {"number": row["number"] + torch.rand(()).item() / 2}


def with_harness(make, workers, stop):
    seen = []
    with tempfile.TemporaryDirectory() as folder:
        for attempt, count in enumerate(workers):
            with contextlib.suppress(Interrupted), Run(folder, every_steps=STOP, progress=False) as run:
                run.track(model=torch.nn.Linear(1, 1))
                for _ in run.epochs(1):
                    for batch in run.batches(torch.utils.data.DataLoader(make(), BATCH, num_workers=count)):
                        if run.step == stop and not attempt:
                            raise Interrupted
                        seen += batch["number"].tolist()
    return seen


def with_torchdata(make, workers, stop):
    seen, state = [], None
    for count in workers:
        torch.manual_seed(0)
        loader = StatefulDataLoader(make(), BATCH, num_workers=count)
        if state:
            loader.load_state_dict(state)
        for step, batch in enumerate(loader, 1):
            seen += batch["number"].tolist()
            if step == stop and not state:
                state = loader.state_dict()
                break
    return seen


CASES = {
    "A plain stream": (numbers, (2, 2)),
    "Another number of workers": (numbers, (2, 0)),
    "Augmented": (lambda: numbers().map(augmented), (2, 2)),
    "After `.shuffle()`": (lambda: numbers().shuffle(0, buffer_size=50), (2, 2)),
}


def verdict(peer, make, workers):
    straight = peer(make, workers[:1], None)
    try:
        resumed = peer(make, workers, STOP)
    except (AssertionError, LookupError, ValueError):
        return "fails"
    if lost := SAMPLES - len(set(map(int, resumed))):
        return f"{lost} samples lost"
    return "exact" if resumed == straight else "differs"


def table():
    peers = {"harness": with_harness, "StatefulDataLoader": with_torchdata}
    found = {name: [verdict(peer, *case) for case in CASES.values()] for name, peer in peers.items()}
    print("\n| | " + " | ".join(CASES) + " |\n|" + " --- |" * (len(CASES) + 1))
    for name, verdicts in found.items():
        print(f"| {name} | " + " | ".join(verdicts) + " |")


if __name__ == "__main__":
    table()
