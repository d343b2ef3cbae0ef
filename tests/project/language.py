"""A small transformer with dropout and tied embeddings, and random text for it."""

import torch
from torch import nn

LANGUAGE = ("model._target_=language.Transformer",)
LANGUAGE += ("data.train._target_=language.text", "data.val._target_=language.text")


class Transformer(nn.Module):
    def __init__(self, width=16, depth=2, vocabulary=21, window=6):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.places = nn.Parameter(torch.randn(window, width) / 10)
        layers = (nn.TransformerEncoderLayer(width, 2, 2 * width, batch_first=True) for _ in range(depth))
        self.blocks = nn.ModuleList(layers)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.tokens.weight
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(window), persistent=False)
        self.init_weights()

    def init_weights(self):
        nn.init.normal_(self.head.weight, std=0.02)

    def forward(self, tokens):
        hidden = self.tokens(tokens) + self.places
        for block in self.blocks:
            hidden = block(hidden, src_mask=self.mask)
        return self.head(hidden[:, -1])


def text(count, vocabulary=21, window=6):
    tokens = torch.randint(vocabulary, (count, window), generator=torch.Generator().manual_seed(count))
    return torch.utils.data.TensorDataset(tokens, tokens[:, 0])
