import random

import numpy as np
import torch

from harness.runtime import seeding


def draws():
    return torch.rand(()).item(), np.random.rand(), random.random()


def test_each_global_generator_follows_the_position_and_the_labels_alone():
    found = []
    for labels, position in [(("step", 0), 5), (("step", 0), 6), (("step", 1), 5), (("step", 0), 5)]:
        seeding.Seeder(0, *labels).reseed(position)
        found.append(draws())
    assert found[0] == found[3] and all(len(set(values)) == 3 for values in zip(*found, strict=True))


def test_loading_in_between_leaves_the_steps_draws_alone():
    (seeder := seeding.Seeder(0, "step")).reseed()
    wanted = draws()
    seeder.reseed()
    with seeding.preserved(), seeding.preserved():
        seeder.reseed(9)
        draws()
    assert draws() == wanted
