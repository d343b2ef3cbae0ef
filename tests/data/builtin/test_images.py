import numpy as np
import torch

from harness.config import groups
from harness.data.builtin.images import Images, Labelled

from image_files import (
    LABELS,
    PIXELS,
)


def images(**changes):
    options = {
        "size": 32,
        "crop": 3,
        "padding": "zeros",
        "flip": True,
        "mean": [0.1, 0.2, 0.3],
        "std": [0.5],
        **changes,
    }
    unused = dict.fromkeys(
        ["batch_size", "drop_last", "val_fraction", "root", "workers", "url", "sampler", "folds", "fold"]
    )
    return Images(Labelled(PIXELS, LABELS), groups.Images(**options, **unused), 0, torch.device("cpu"))


def test_augmentation_is_a_shift_and_a_mirror_that_follow_from_epoch_and_index():
    def batch(indices, epoch):
        return next(images().batches(np.array(indices), [slice(0, len(indices))], epoch))[0]

    padded = torch.from_numpy(np.pad(PIXELS, ((0, 0), (3, 3), (3, 3), (0, 0)))).permute(0, 3, 1, 2)
    padded = (padded / 255 - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)) / 0.5
    moves = set()
    for image, source in zip(batch(range(60), 0), padded, strict=True):
        crops = {(top, left): source[:, top : top + 32, left : left + 32] for top in range(7) for left in range(7)}
        crops.update({(*corner, "mirrored"): crop.flip(2) for corner, crop in crops.items()})
        (move,) = [move for move, crop in crops.items() if torch.allclose(image, crop, atol=1e-5)]
        moves.add(move)
    assert len(moves) > 30 and {len(move) for move in moves} == {2, 3}
    assert torch.equal(batch([5, 9], 0)[1], batch([9], 0)[0])
    assert not torch.equal(batch(range(9), 0), batch(range(9), 1))
    assert torch.allclose(batch(range(60), None), padded[:, :, 3:35, 3:35], atol=1e-5)


def test_a_reflected_shift_is_a_crop_of_the_reflected_image():
    plain = next(images().batches(np.arange(60), [slice(0, 60)], None))[0]
    moved = next(images(padding="reflect", flip=False).batches(np.arange(60), [slice(0, 60)], 0))[0]
    crops = torch.nn.functional.pad(plain, (3, 3, 3, 3), "reflect").unfold(2, 32, 1).unfold(3, 32, 1)
    found = (crops == moved[:, :, None, None]).all(-1).all(-1).all(1).flatten(1)
    assert found.any(1).all() and len(set(found.int().argmax(1).tolist())) > 20


def test_early_sizes_resize_the_first_epochs_only_and_never_evaluation():
    def batch(source, epoch):
        return next(source.batches(np.arange(8), [slice(0, 8)], epoch))[0]

    growing = images(early_sizes=[20, 24])
    for epoch, size in {0: 20, 1: 24, 2: 32, None: 32}.items():
        assert batch(growing, epoch).shape == (8, 3, size, size)
        assert torch.equal(batch(growing, epoch), batch(images(size=size), epoch))


def test_alternate_flips_mirror_each_image_in_every_other_epoch():
    source = images(crop=0, flip="alternate")
    plain, first, second, third = (next(source.batches(np.arange(60), [slice(0, 60)], e))[0] for e in (None, 0, 1, 2))
    assert torch.equal(first, second.flip(-1)) and torch.equal(first, third)
    assert 15 < (first == plain).flatten(1).all(1).sum() < 45
