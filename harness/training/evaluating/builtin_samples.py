"""This module draws the samples of the built-in tasks: what a GAN generates, and how a language model goes on."""

from collections.abc import Callable, Mapping
from typing import Any

import PIL.Image
import PIL.ImageDraw
import torch
from torch import Tensor, nn

from harness.metrics.media import Histogram, Image, Media, Text
from harness.runtime import seeding
from harness.training import tasks

MOST_PICTURES = 64
POINTS = 512
PLOT_SIDE = 256  # in pixels
PROMPT_TOKENS = 16
NEW_TOKENS = 32
TOP_K = 40
_REAL_COLOUR = (175, 184, 193)
_GENERATED_COLOUR = (9, 105, 218)


def of_gan(model: Any, batch: Any) -> dict[str, Media]:
    """Return generated pictures as a grid, points as a plot over the real ones, or single numbers as a histogram."""
    real = batch[0] if isinstance(batch, list | tuple) else batch

    def generate(count: int) -> Tensor:
        # The noise is drawn on the host, so that it is the same on every device.
        return model.generator(torch.randn(count, model.latent).to(real.device)).float().cpu()

    if real.dim() > 2 and (real.dim() == 3 or real.shape[1] in (1, 3, 4)):
        shape = real.shape[1:] if real.dim() == 4 else (1, *real.shape[1:])
        pictures = generate(min(MOST_PICTURES, len(real))).reshape(-1, *shape)
        black, white = float(real.min()), float(real.max())
        return {"generated": Image(pictures, (black, white) if black < white else None)}
    points = generate(POINTS).reshape(POINTS, -1)
    if points.shape[1] == 1:
        return {"generated": Histogram(points)}
    return {"generated": _scatter_plot(real.flatten(1)[:, :2].float().cpu(), points[:, :2])}


def _scatter_plot(real: Tensor, generated: Tensor) -> Image:
    """Plot generated points in blue over real ones in grey. The real ones alone set the axes, so those stay put."""
    low, high = real.amin(0), real.amax(0)
    centre = (low + high) / 2
    span = 1.5 * (high - low).clamp(min=1e-6)
    picture = PIL.Image.new("RGB", (PLOT_SIDE, PLOT_SIDE), "white")
    pen = PIL.ImageDraw.Draw(picture)
    for points, colour, radius in ((real, _REAL_COLOUR, 3), (generated, _GENERATED_COLOUR, 1)):
        places = ((points - centre) / span + 0.5).nan_to_num().clamp(0, 1) * (PLOT_SIDE - 1)
        for x, height in places.round().tolist():
            y = PLOT_SIDE - 1 - height
            pen.ellipse((x - radius, y - radius, x + radius, y + radius), colour)
    return Image(picture)


def of_language_model(task: tasks.CausalLm, split: Any, model: nn.Module, batch: Any) -> dict[str, Media]:
    """Return the start of the batch's first sequence, and what the model samples to follow it.

    New tokens overwrite the rest of the sequence. So the model always gets the length that it was trained on, and
    needs no `generate` method: being causal, it does not see the tokens that are still to be overwritten.
    """
    sequence, places = _first_sequence(batch)
    tokens = sequence["input_ids"][0] if isinstance(sequence, dict) else sequence[0]
    prompt_length = max(1, min(PROMPT_TOKENS, len(places) // 2))
    places = places[: prompt_length + NEW_TOKENS]
    vocabulary = 0
    for previous, place in zip(places[prompt_length - 1 :], places[prompt_length:], strict=False):
        logits = tasks.logits_of(task._call(model, sequence))[0, previous].float().cpu()
        vocabulary = len(logits)
        likeliest = logits.topk(min(TOP_K, vocabulary))
        tokens[place] = int(likeliest.indices[torch.multinomial(likeliest.values.softmax(0), 1)])
    decode = _decoder([task, split, model], vocabulary)
    chosen = tokens[places].tolist()
    return {"prompt": Text(decode(chosen[:prompt_length])), "generated": Text(decode(chosen))}


def _first_sequence(batch: Any) -> tuple[Any, list[int]]:
    """Return a batch that has only the first sequence, and the places in it that are not padding."""
    if not isinstance(batch, Mapping):
        tokens = (batch if isinstance(batch, Tensor) else batch[0])[:1].long()
        return tokens, list(range(tokens.shape[1]))
    sequence = {key: value[:1] if isinstance(value, Tensor) and value.dim() else value for key, value in batch.items()}
    mask = sequence.get("attention_mask")
    if mask is None or mask.dim() != 2:
        return sequence, list(range(sequence["input_ids"].shape[1]))
    return sequence, mask[0].cpu().nonzero().flatten().tolist()


def _decoder(holders: list[Any], vocabulary: int) -> Callable[[list[int]], str]:
    """Return the `decode` of a tokenizer that one of these objects holds. Failing that, tokens are bytes or numbers."""
    for _, part in seeding.parts_of(holders):
        is_tokenizer = all(callable(getattr(type(part), name, None)) for name in ("encode", "decode"))
        if is_tokenizer and not isinstance(part, nn.Module):
            return part.decode
    if vocabulary == 256:
        return lambda tokens: bytes(tokens).decode(errors="replace")
    return lambda tokens: " ".join(map(str, tokens))
