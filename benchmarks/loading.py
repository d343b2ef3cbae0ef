"""How fast batches come through `run.batches`, beside the bare DataLoader."""

import shutil
import time

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchvision.transforms import v2

from harness import Run

from timing import interleaved, show

BATCH, BATCHES = 64, 30
PIXELS = torch.randint(256, (256, 3, 32, 32), dtype=torch.uint8)
AUGMENT = v2.Compose([v2.RandomCrop(32, 4), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)])


class Augmented(Dataset):
    def __len__(self):
        return BATCH * BATCHES

    def __getitem__(self, index):
        return AUGMENT(PIXELS[index % 256]), index % 10


class InMemory(Dataset):
    def __len__(self):
        return 20 * BATCH * BATCHES

    def __getitem__(self, index):
        return PIXELS[index % 256], index % 10


class Streamed(IterableDataset):
    def __iter__(self):
        return map(Augmented().__getitem__, range(BATCH * BATCHES))


def bare(loader):
    began = time.perf_counter()
    return sum(1 for _ in loader) / (time.perf_counter() - began)


def through_run(loader):
    shutil.rmtree("loading", ignore_errors=True)
    with Run("loading", progress=False) as run:
        run.track(model=torch.nn.Linear(1, 1))
        for _ in run.epochs(1):
            return bare(run.batches(loader))


def compare(repeats):
    torch.set_num_threads(1)
    loaders = {
        "Augmented images": DataLoader(Augmented(), BATCH, shuffle=True),
        "With a worker": DataLoader(Augmented(), BATCH, shuffle=True, num_workers=1),
        "As a stream": DataLoader(Streamed(), BATCH),
        "Tensors that need no work": DataLoader(InMemory(), BATCH, shuffle=True),
    }
    for title, loader in loaders.items():
        contenders = {"bare": lambda one=loader: bare(one), "run.batches": lambda one=loader: through_run(one)}
        show(f"{title}, batches/s", interleaved(contenders, 3 * repeats), "bare")
