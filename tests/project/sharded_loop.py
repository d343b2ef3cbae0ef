"""A user's script on four ranks that shards in other ways than the trainer: sharded_loop.py LAYOUT FOLDER STOP"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from harness import Run

layout, folder, stop = sys.argv[1:]
dist.init_process_group("gloo")
with Run(folder, every_steps=2, progress=False) as run:
    model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.Linear(16, 12))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    if layout == "replicas":
        fully_shard(model, mesh=grid)
    elif layout == "columns":
        fully_shard(model, shard_placement_fn=lambda parameter: Shard(parameter.dim() - 1))
    else:
        parallelize_module(model, grid["inner"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(model, mesh=grid["outer"])
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    run.track(model=model, optimizer=optimizer)
    while run.step < int(stop):
        optimizer.zero_grad()
        (loss := model(torch.randn(4, 8)).square().mean()).backward()
        optimizer.step()
        run.end_step(loss=loss)
whole = {f"model/{name}": tensor.full_tensor() for name, tensor in model.state_dict().items()}
if dist.get_rank() == 0:
    torch.save(whole, f"{folder}.pt")
dist.destroy_process_group()
