"""This module refuses a version of a library that its host has not been tested with."""

import re

from harness.runtime.errors import InputError


def require_tested(library: str, version: str, oldest: tuple[int, int], newest: tuple[int, int]) -> None:
    """Raise unless `version` is a release from `oldest` to `newest`, each of which is (major, minor)."""
    release = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
    if oldest <= release <= newest:
        return
    first = ".".join(map(str, oldest))
    last = ".".join(map(str, newest))
    tested = first if oldest == newest else f"{first} to {last}"
    raise InputError(
        f"harness.attach is tested with {library} {tested}, and this is {version}, whose resume may not be exact. "
        f"Install a tested version: pip install '{library}>={first},<{newest[0]}.{newest[1] + 1}'"
    )
