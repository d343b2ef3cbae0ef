"""Read and set the state of a random generator, whether it is PyTorch's, NumPy's or Python's."""

import random
from typing import Any

import numpy as np
import torch


def family_of(value: Any) -> str | None:
    """Return the name under which a checkpoint knows this sort of generator, or None if the value is no generator."""
    if isinstance(value, torch.Generator):
        return f"torch.{value.device.type}"
    if isinstance(value, np.random.Generator):
        return "numpy"
    if isinstance(value, np.random.RandomState):
        return "numpy.legacy"
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):  # which has no state
        return "python"
    return None


def state_of(generator: Any) -> Any:
    """Return a generator's state, as values that a checkpoint can hold."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate()


def set_state(generator: Any, state: Any) -> None:
    """Put a generator back to a state that `state_of` returned."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def build(family: str, state: Any) -> Any:
    """Return a new generator of a family, in the given state."""
    generator: Any
    if family.startswith("torch."):
        generator = torch.Generator(family.removeprefix("torch."))
    elif family == "python":
        generator = random.Random()
    else:
        bits = getattr(np.random, state["bit_generator"])()
        generator = np.random.Generator(bits) if family == "numpy" else np.random.RandomState(bits)
    set_state(generator, state)
    return generator


def are_alike(first: Any, second: Any) -> bool:
    """Return whether two values are generators of one algorithm, so that either can take the other's state."""
    family = family_of(first)
    if family is None or family != family_of(second):
        return False
    return not family.startswith("numpy") or state_of(first)["bit_generator"] == state_of(second)["bit_generator"]
