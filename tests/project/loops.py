"""python loops.py KIND FOLDER: a user's script for each way of getting batches."""

import io
import os
import random
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils import data

from harness import Run

import mine

WORKERS = int(os.environ.get("WORKERS", 0))


class Recorded(mine.Samples):
    def __getitem__(self, index):
        with open("loaded", "a") as file:
            print(index, file=file)
        return super().__getitem__(index)


class Buckets:
    """Batches of like lengths, of any size, in a new order each time."""

    def __iter__(self):
        order = sorted(range(54), key=lambda index: index % 5 + random.random())
        batches = [
            order[start:stop] for start, stop in [(0, 9), (9, 12), (12, 22), (22, 28), (28, 40), (40, 47), (47, 54)]
        ]
        return iter(random.sample(batches, len(batches)))

    def __len__(self):
        return 7


def noisy(index):
    return torch.full((3, 8, 8), index / 54) + torch.randn(3, 8, 8) + float(os.environ.get("SHIFT", 0)), index % 4


class Counting(data.IterableDataset):
    def __init__(self, count=54):
        self.count, self.at = count, 0

    def __iter__(self):
        self.at = 0
        return self.rest()

    def rest(self):
        while self.at != self.count:
            self.at += 1
            with open("loaded", "a") as file:
                print(self.at - 1, file=file)
            yield noisy(self.at - 1)
        self.at = 0


class Stateful(Counting):
    __iter__ = Counting.rest

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, saved):
        self.at = saved["at"]


def parquet():
    import datasets

    datasets.disable_progress_bars()
    paths = [f"part{part}.parquet" for part in range(3)]
    for part, path in enumerate(paths):
        if not Path(path).exists():
            datasets.Dataset.from_dict({"number": range(18 * part, 18 * part + 18)}).to_parquet(path, batch_size=5)
    return datasets.IterableDataset.from_parquet(paths)


def of_rows(rows):
    return data.default_collate([noisy(row["number"]) for row in rows])


def decoded(sample):
    return torch.from_numpy(np.load(io.BytesIO(sample["npy"]))) + torch.randn(3, 8, 8), int(sample["cls"])


def shards():
    import webdataset

    for part in range(3):
        if not Path(f"shard{part}.tar").exists():
            with webdataset.TarWriter(f"shard{part}.tar") as shard:
                for index in range(18 * part, 18 * part + 18):
                    shard.write({"__key__": str(index), "npy": np.full((3, 8, 8), index / 54, "f"), "cls": index % 4})
    return webdataset.WebDataset("shard{0..2}.tar", shardshuffle=3, detshuffle=True, seed=1).map(decoded)


def loader(dataset, **options):
    return data.DataLoader(dataset, num_workers=WORKERS, **options)


BATCHES = {
    "weighted": lambda run: run.batches(
        loader(
            Recorded(54),
            batch_size=8,
            sampler=data.WeightedRandomSampler(range(1, 55), 54, generator=torch.Generator()),
            persistent_workers=WORKERS > 0,
        )
    ),
    "buckets": lambda run: run.batches(loader(Recorded(54), batch_sampler=Buckets())),
    "stream": lambda run: run.batches(Counting(), 8, num_workers=WORKERS, shuffle_window=20),
    "stateful": lambda run: run.batches(loader(Stateful(), batch_size=8), shuffle_window=20),
    "parquet": lambda run: run.batches(loader(parquet(), batch_size=8, collate_fn=of_rows)),
    "shuffled parquet": lambda run: run.batches(
        loader(parquet().shuffle(0, buffer_size=10), batch_size=8, collate_fn=of_rows)
    ),
    "webdataset": lambda run: run.batches(shards(), 8, num_workers=WORKERS, shuffle_window=16),
}


def main(kind, folder):
    with Run(folder, every_steps=3, progress=False) as run:
        model = mine.Net()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        run.track(model=model, optimizer=optimizer)
        scheduler, lowest = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5), 99.0
        if "FORGET" not in os.environ:
            run.track(scheduler=scheduler)
        batches = BATCHES[kind](run)
        for _ in run.epochs(3):
            for images, labels in batches:
                optimizer.zero_grad()
                (loss := F.cross_entropy(model(images), labels)).backward()
                optimizer.step(), scheduler.step(), run.log(loss=loss)
                lowest = min(lowest, loss.item())
    Path("done").touch()


if __name__ == "__main__":
    main(*sys.argv[1:])
