"""A tensor's copy in host memory, which one save after another fills.

What follows the copying is done in NumPy, which leaves the training threads' cores alone.
"""

from typing import Any

import torch
import xxhash

from harness.checkpoint import tree

_BLOCK_BYTES = 1 << 19  # work on a block of this size stays in a core's own cache
_INFINITY = {torch.float16: 0x7C00, torch.bfloat16: 0x7F80, torch.float32: 0x7F80 << 16, torch.float64: 0x7FF << 52}


class HostCopy:
    def __init__(self, like: torch.Tensor, pinned: bool) -> None:
        self.tensor = torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=pinned)
        self.content, self.outline = tree.content_of(self.tensor), tree.outline(like)
        self._channels_last = False

    def fits(self, source: torch.Tensor) -> bool:
        return self.tensor.shape == source.shape and self.tensor.dtype == source.dtype

    def fill(self, source: torch.Tensor, pinned: bool) -> None:
        """Reordering takes twice as long as copying, so it is left to `put_channels_first`."""
        self._channels_last = not source.is_contiguous() and source.is_contiguous(memory_format=torch.channels_last)
        target = self.tensor.as_strided(source.shape, source.stride()) if self._channels_last else self.tensor
        target.copy_(source, non_blocking=pinned)

    def put_channels_first(self) -> None:
        if not self._channels_last:
            return
        outputs, channels = self.tensor.shape[:2]
        values = self.content.view(f"u{self.tensor.itemsize}").reshape(outputs, channels, -1)
        step = max(1, _BLOCK_BYTES // values[0].nbytes)
        for block in (values[start : start + step] for start in range(0, outputs, step)):
            places = block.reshape(len(block), -1, channels).copy()
            if places.shape[1] > channels:
                block[...] = places.transpose(0, 2, 1)
                continue
            for place in range(places.shape[1]):  # NumPy's own inner loop would be over a filter's nine places
                block[:, :, place] = places[:, place]

    def is_finite(self) -> bool:
        if not (infinity := _INFINITY.get(self.tensor.dtype)):
            return not self.tensor.is_floating_point() or bool(self.tensor.float().isfinite().all())
        size = self.tensor.itemsize
        blocks = (self.content[start : start + _BLOCK_BYTES] for start in range(0, len(self.content), _BLOCK_BYTES))
        # As whole numbers, infinity and NaN lie above all else of their sign. NumPy has no bfloat16.
        return all(
            one.view(f"i{size}").max() < infinity and one.view(f"u{size}").max() < infinity | 1 << 8 * size - 1
            for one in blocks
        )

    def describe(self) -> dict[str, Any]:
        """As `tree.describe` does."""
        return {**self.outline, "checksum": xxhash.xxh3_128_hexdigest(self.content.data)}
