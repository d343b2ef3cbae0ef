import torch

from harness.models import resnet

from support import (
    assert_equal_tensors,
)


def test_resnet50_is_torchvisions():
    from torchvision.models import resnet50

    torch.manual_seed(0)
    theirs = resnet50()
    torch.manual_seed(0)
    ours, images = resnet.resnet50(3, 1000, "imagenet"), torch.randn(2, 3, 32, 32)
    assert_equal_tensors(ours.state_dict(), theirs.state_dict())
    assert torch.equal(ours(images), theirs(images))
