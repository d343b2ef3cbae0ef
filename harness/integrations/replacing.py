"""These functions replace a method of one object for a while, where a trainer offers no hook."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an object's attribute another value inside the with-block. Its class is not touched."""
    own = vars(owner)
    had_one = name in own
    before = own.get(name)
    own[name] = value
    try:
        yield
    finally:
        if had_one:
            own[name] = before
        else:
            del own[name]


def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Have an object's method call `wrapper` inside the with-block, with the real method as its first argument."""
    return replaced(owner, name, functools.partial(wrapper, getattr(owner, name)))


def muted(owner: Any, name: str) -> contextlib.AbstractContextManager[None]:
    """Have an object's method do nothing inside the with-block."""
    return replaced(owner, name, lambda *arguments, **options: None)
