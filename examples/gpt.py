"""A small GPT on random windows of a memory-mapped file: torchrun --nproc-per-node 2 gpt.py FILE [STEPS]"""

import sys

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from harness import Run

WINDOW, WIDTH, BATCH = 32, 64, 8


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Embedding(WINDOW, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True, norm_first=True)
        self.blocks, self.head = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), nn.Linear(WIDTH, 256)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(WINDOW)
        return self.head(self.blocks(self.tokens(tokens) + self.places.weight, mask, is_causal=True))


text, steps = np.memmap(sys.argv[1], np.uint8, "r"), int(sys.argv[2]) if sys.argv[2:] else 1000
dist.init_process_group("gloo")
with Run("runs/gpt", every_steps=10) as run:
    model = nn.parallel.DistributedDataParallel(Gpt(), find_unused_parameters=True)
    optimizer = torch.optim.AdamW(model.parameters(), 0.003)
    run.track(model=model, optimizer=optimizer)
    while run.step < steps:
        starts = torch.randint(len(text) - WINDOW, (BATCH,))
        windows = torch.from_numpy(np.stack([text[start : start + WINDOW + 1] for start in starts])).long()
        loss = F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.end_step(loss=loss)
dist.destroy_process_group()
