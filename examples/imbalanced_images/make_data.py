"""Write an imbalanced folder of CIFAR-10 images to data/animals. CIFAR-10 is taken from the folder given, or data/."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

from harness.data.builtin import cifar10

TRAINING = {"bird": 400, "cat": 120, "deer": 40, "frog": 16}

found = cifar10.load(Path(*sys.argv[1:] or ["data"]), f"https://www.cs.toronto.edu/~kriz/{cifar10.ARCHIVE}")
for split, images in {"train": found.train, "val": found.test}.items():
    for name, count in TRAINING.items():
        (folder := Path("data/animals", split, name)).mkdir(parents=True, exist_ok=True)
        chosen = np.flatnonzero(images.labels == cifar10.CLASSES.index(name))[
            : count if split == "train" else count // 2
        ]
        for index in chosen:
            Image.fromarray(images.pixels[index]).save(folder / f"{index}.png")
