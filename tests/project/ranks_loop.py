"""A user's script under torchrun: ranks_loop.py ddp|fsdp FOLDER"""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

from harness import Run

import mine

dist.init_process_group("gloo")
with Run(sys.argv[2], every_steps=2, progress=False, mirror=os.environ.get("MIRROR")) as run:
    model, samples = mine.Net(), mine.Samples(54)
    if sys.argv[1] == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters="PLAIN" not in os.environ)
    else:
        fully_shard(model)
    optimizer, totals = torch.optim.Adam(model.parameters(), 0.01), {"loss": 0.0}
    run.track(model=model, optimizer=optimizer, totals=totals)
    loader = DataLoader(samples, 4, sampler=DistributedSampler(samples), num_workers=int(os.environ.get("WORKERS", 0)))
    for _ in run.epochs(2):
        for images, labels in run.batches(loader):
            optimizer.zero_grad()
            (loss := torch.nn.functional.cross_entropy(model(images), labels)).backward()
            optimizer.step(), run.log(loss=loss)
            totals["loss"] += loss.item()
dist.destroy_process_group()
