"""Copy a state from a CUDA device to the host while the loop goes on training.

The next step changes the tensors, so each is first duplicated on the device, which is about fifty times as fast as
the way to the host. The loop waits only for that. A side stream then brings the duplicates to the host.
"""

import contextlib
import functools
from collections.abc import Sequence

import torch

from harness.checkpoint.host_copy import HostCopy

SMALLEST_DUPLICATED_BYTES = 1 << 20  # a smaller tensor reaches the host in about the time that a launch takes
SHARE_OF_FREE_MEMORY = 0.5  # that the duplicates may take


def start_copying(pairs: Sequence[tuple[torch.Tensor, HostCopy]]) -> torch.cuda.Event:
    """Start to copy the tensors of one device into their host copies, and return an event that marks the end.

    The tensors may be changed as soon as this returns. One for whose duplicate there is no room is waited for.
    """
    device = pairs[0][0].device
    stream = _side_stream(device)
    room = SHARE_OF_FREE_MEMORY * torch.cuda.mem_get_info(device)[0]
    torch.cuda.synchronize(device)  # a script may have work queued on streams of its own
    duplicates = []
    with torch.cuda.stream(stream):
        for source, copy in pairs:
            if SMALLEST_DUPLICATED_BYTES <= source.nbytes <= room:
                with contextlib.suppress(torch.OutOfMemoryError):  # the process may be limited to a part of the device
                    duplicates.append((source.detach().clone(), copy))
                    room -= source.nbytes
                    continue
            copy.fill(source, pinned=True)
        stream.synchronize()
        for duplicate, copy in duplicates:
            copy.fill(duplicate, pinned=True)
    # The duplicates are freed on return. Only later work on this stream can reuse their memory, and if training runs
    # short, the allocator waits for the copies and takes it back.
    arrived = torch.cuda.Event(blocking=True)
    arrived.record(stream)
    return arrived


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the device's stream for saves. It is always the same, since the allocator keeps memory for each stream."""
    return torch.cuda.Stream(device)
