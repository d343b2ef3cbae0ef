import pytest
import torch

from harness.models.airbench import Airbench
from harness.training.muon import Muon

from accelerators import write_cifar10
from mine import dim_then_bright
from support import assert_same, harness, refused, tensors

SMALL_FAST = ("train", "experiment=cifar10_faster", "data.batch_size=5", "model.widths=[8,8,8]")


def test_a_filter_bank_gets_the_update_that_torchs_muon_gives_its_matrix():
    filters = torch.nn.Parameter(torch.randn(8, 4, 3, 3).to(memory_format=torch.channels_last))
    matrix, start = torch.nn.Parameter(filters.detach().reshape(8, -1).clone()), filters.detach().clone()
    ours, theirs = Muon([filters], 0.1, 0.9, 0.01, True, 5, False), torch.optim.Muon([matrix], 0.1, 0.01, 0.9)
    for _ in range(3):
        filters.grad = torch.randn_like(filters)
        matrix.grad = filters.grad.reshape(8, -1).clone()
        ours.step(), theirs.step()
    assert (filters - start).abs().max() > 0.05
    assert torch.allclose(filters.reshape(8, -1), matrix, atol=3e-3)  # torch's iterates in bf16


def test_whitening_gives_uncorrelated_features_of_unit_variance():
    images = torch.nn.functional.avg_pool2d(torch.randn(64, 3, 34, 34), 3, 1) * 3
    (model := Airbench(3, 10, [8], 1)).fit_whitening(images)
    features = model.whiten(images)[:, :12].transpose(0, 1).flatten(1)
    assert torch.allclose(features @ features.T / features.shape[1], torch.eye(12), atol=0.01)


@pytest.mark.parametrize("experiment", ["cifar10_fast", "cifar10_fast_gpu"])
def test_the_fast_recipe_resumes_exactly_from_inside_an_epoch_and_from_its_edge(experiment):
    write_cifar10()
    train = ("train", f"experiment={experiment}", "data.batch_size=5", "model.widths=[8,8,8]", "trainer.epochs=3")
    assert "all of one class" not in harness(*train, "run.dir=straight").text
    for stop in (2, 4, "null"):
        harness(*train, "run.dir=run", "resume=auto", f"trainer.stop_at={stop}")
    assert_same("run", "straight")


def test_images_that_grow_resume_exactly_on_both_sides_of_a_change_of_size():
    write_cifar10()
    train = (*SMALL_FAST, "trainer.epochs=3", "data.early_sizes=[9,20]")
    assert "never trains" not in harness(*train, "run.dir=straight").text
    for stop in (3, 4, 9, "null"):
        harness(*train, "run.dir=run", "resume=auto", f"trainer.stop_at={stop}")
    assert_same("run", "straight")


def test_early_sizes_that_cannot_work_are_named():
    write_cifar10()
    assert "at least 9 px" in refused(*SMALL_FAST, "data.early_sizes=[20,8]")
    assert "data.early_sizes=[]" in refused("train", "experiment=mlp_cifar10", "data.early_sizes=[20]")
    assert "never trains at data.size=32" in harness(*SMALL_FAST, "trainer.epochs=2", "data.early_sizes=[20,24]").text


def whiten_sorted_images(folder, *overrides):
    data = ("data=custom", "+data.train._target_=mine.dim_then_bright", "data.batch_size=4", "task=classify")
    model = ("model=airbench", "model.widths=[4]", "trainer.stop_at=0", "checkpoint.overlap=0")
    return harness("train", *data, *model, f"run.dir={folder}", *overrides).text


def test_whitening_that_sees_one_class_is_warned_of_and_the_remedy_fits_it_to_a_mixed_sample():
    images = torch.stack([image for image, _ in dim_then_bright()])

    def variance(folder):
        return torch.nn.functional.conv2d(images, tensors(folder)["model/whiten.weight"]).var()

    warning = whiten_sorted_images("first")
    assert "all of one class" in warning and "model.whiten_on=5000" in warning
    assert variance("first") > 10
    assert "all of one class" not in whiten_sorted_images("mixed", "model.whiten_on=5000")
    assert 0.8 < variance("mixed") < 1.2
    whiten_sorted_images("half", "model.whiten_on=1000")  # 5,000 is all of these images, and so needs no random draw
    assert 0.8 < variance("half") < 1.2


def test_whitening_that_is_loaded_from_a_checkpoint_is_not_warned_of():
    whiten_sorted_images("first")
    assert "all of one class" not in whiten_sorted_images("first", "resume=true", "trainer.stop_at=1")
    assert "all of one class" not in whiten_sorted_images("tuned", "init_from=first")
