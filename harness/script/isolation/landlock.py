"""This module has Linux refuse a process's writes outside some folders, even those of C code and of other programs.

It uses Landlock, which needs no privileges: https://docs.kernel.org/userspace-api/landlock.html
"""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # system calls, with the same numbers on every architecture
_ASK_VERSION = 1
_PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38
_WRITE_FILE = 1 << 1
_REMOVE_MAKE_AND_MOVE = sum(1 << bit for bit in range(4, 14))
_TRUNCATE = 1 << 14  # from version 3


def forbid_writes_outside(folders: Iterable[str]) -> bool:
    """Restrict this process and all that it starts, for good. Return False if this system cannot."""
    if sys.platform != "linux":
        return False
    libc = ctypes.CDLL(None)

    def call(*arguments: int | bytes | None) -> int:
        return libc.syscall(*(ctypes.c_long(value) if isinstance(value, int) else value for value in arguments))

    version = call(_CREATE_RULESET, None, 0, _ASK_VERSION)
    if version < 2:  # version 1 forbids every move between folders, which a checkpoint needs
        return False
    writes = _WRITE_FILE | _REMOVE_MAKE_AND_MOVE | (_TRUNCATE if version >= 3 else 0)
    ruleset = call(_CREATE_RULESET, struct.pack("=Q", writes), 8, 0)
    if ruleset < 0:
        return False
    try:
        for folder in folders:
            descriptor = os.open(folder, os.O_PATH)
            call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", writes, descriptor), 0)
            os.close(descriptor)
        libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        return call(_RESTRICT_SELF, ruleset, 0) == 0
    finally:
        os.close(ruleset)
