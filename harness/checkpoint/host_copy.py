"""Keep a tensor's copy in host memory, which one save after another fills.

All work after the copying is done in NumPy, which leaves the training threads' cores alone.
"""

from typing import Any

import torch
import xxhash

from harness.checkpoint import tree

_BLOCK_BYTES = 1 << 19  # work on a block of this size stays in a core's own cache
# The bits of positive infinity in each floating dtype.
_INFINITY = {torch.float16: 0x7C00, torch.bfloat16: 0x7F80, torch.float32: 0x7F80 << 16, torch.float64: 0x7FF << 52}


class HostCopy:
    """A HostCopy is the buffer for one tensor. `tensor` and `content`, its bytes as an array, share their memory."""

    def __init__(self, like: torch.Tensor, pinned: bool) -> None:
        self.tensor = torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=pinned)
        self.content = tree.content_of(self.tensor)
        self.outline = tree.outline(like)
        self._channels_last = False

    def fits(self, source: torch.Tensor) -> bool:
        """Return whether this buffer can be used again for a tensor."""
        return self.tensor.shape == source.shape and self.tensor.dtype == source.dtype

    def fill(self, source: torch.Tensor, pinned: bool) -> None:
        """Copy a tensor into the buffer. A copy into pinned memory is only queued.

        A channels_last tensor is copied as it lies. Reordering takes twice as long as copying, so the writer's thread
        does that afterwards, with `put_channels_first`.
        """
        self._channels_last = not source.is_contiguous() and source.is_contiguous(memory_format=torch.channels_last)
        target = self.tensor.as_strided(source.shape, source.stride()) if self._channels_last else self.tensor
        target.copy_(source, non_blocking=pinned)

    def put_channels_first(self) -> None:
        """Reorder a copy of a channels_last tensor, in place, into the row-major order of the files."""
        if not self._channels_last:
            return
        outputs, channels = self.tensor.shape[:2]
        values = self.content.view(f"u{self.tensor.itemsize}").reshape(outputs, channels, -1)
        filters_per_block = max(1, _BLOCK_BYTES // values[0].nbytes)
        for start in range(0, outputs, filters_per_block):
            block = values[start : start + filters_per_block]
            by_pixel = block.reshape(len(block), -1, channels).copy()
            pixels = by_pixel.shape[1]
            if pixels > channels:
                block[...] = by_pixel.transpose(0, 2, 1)
                continue
            for pixel in range(pixels):  # NumPy's own inner loop would be over a filter's mere nine pixels
                block[:, :, pixel] = by_pixel[:, pixel]

    def is_finite(self) -> bool:
        """Return whether the copy holds no infinity and no NaN."""
        infinity = _INFINITY.get(self.tensor.dtype)
        if not infinity:
            return not self.tensor.is_floating_point() or bool(self.tensor.float().isfinite().all())
        size = self.tensor.itemsize
        negative_infinity = infinity | 1 << (8 * size - 1)
        blocks = (self.content[start : start + _BLOCK_BYTES] for start in range(0, len(self.content), _BLOCK_BYTES))
        # As whole numbers, infinity and NaN lie above all else of their sign. NumPy has no bfloat16.
        return all(
            block.view(f"i{size}").max() < infinity and block.view(f"u{size}").max() < negative_infinity
            for block in blocks
        )

    def describe(self) -> dict[str, Any]:
        """Return the copy's entry in a manifest, which is what `tree.describe` returns for the tensor."""
        return {**self.outline, "checksum": xxhash.xxh3_128_hexdigest(self.content.data)}
