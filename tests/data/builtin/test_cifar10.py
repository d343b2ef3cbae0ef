import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from harness import InputError
from harness.data.builtin import cifar10

from image_files import (
    NOWHERE,
    PIXELS,
    as_archive,
    as_batches,
    as_binary,
    as_idx,
    as_images,
    assert_is_the_data,
)
from support import assert_same, column, harness, refused


@pytest.mark.parametrize("form", [as_batches, as_binary, as_archive, as_images])
def test_every_form_of_cifar10_gives_the_same_images_from_its_folder_or_the_parent(form):
    root = Path("mes données")
    path = form(root)
    before = sorted(root.rglob("*"))
    assert_is_the_data(cifar10.load(path, NOWHERE))
    assert_is_the_data(cifar10.load(root, NOWHERE))
    assert sorted(root.rglob("*")) == before  # so the folder may be read-only


def test_stray_files_upper_case_grey_and_rgba_just_work():
    folder = as_images(Path()) / "train" / "class 0"
    for stray in (folder / "Thumbs.db", folder / "._00.png", folder.parent / "README.txt"):
        stray.write_text("not an image")
    (folder.parent / ".ipynb_checkpoints").mkdir()
    (folder / "00.png").rename(folder / "00.PNG")
    Image.fromarray(PIXELS[1]).convert("RGBA").save(folder / "01.png")
    Image.fromarray(PIXELS[2, :, :, 0]).save(folder / "02.png")
    found = cifar10.load(Path(), NOWHERE).train.pixels
    assert len(found) == 50 and np.array_equal(found[:2], PIXELS[:2])
    assert np.array_equal(found[2], PIXELS[2][:, :, [0, 0, 0]])


def test_images_are_decoded_once_and_an_unreadable_one_is_named(capsys):
    folder = as_images(Path())
    cifar10.load(folder, NOWHERE)
    assert "Decoding 50 images" in capsys.readouterr().out
    cifar10.load(folder, NOWHERE)
    assert "Decoding" not in capsys.readouterr().out
    for cached in Path(os.environ["XDG_CACHE_HOME"]).rglob("*.safetensors"):
        cached.write_bytes(cached.read_bytes()[:-5] + b"wrong")
    assert_is_the_data(cifar10.load(folder, NOWHERE))
    (folder / "train/class 1/07.png").write_text("oops")
    with pytest.raises(InputError, match=r"class 1/07\.png"):
        cifar10.load(folder, NOWHERE)


def test_a_batch_that_asks_to_run_code_is_refused():
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    (as_batches(Path()) / "data_batch_2").write_bytes(pickle.dumps({b"data": Trap()}))
    with pytest.raises(InputError, match=r"data_batch_2 .* asks to run"):
        cifar10.load(Path(), NOWHERE)
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    "experiment", ["mlp_cifar10", "mlp_fashion_mnist", "resnet20_cifar10", "resnet50_cifar10", "resnet50_cifar10_224"]
)
def test_each_image_experiment_trains(experiment):
    (as_idx if "fashion" in experiment else as_binary)(Path("data"))
    harness("train", f"experiment={experiment}", "data.batch_size=2", "trainer.stop_at=1", "run.dir=run")
    assert 6 < column("run")[0] < 8.5 if "224" in experiment else 1 < column("run")[0] < 5


def test_an_image_run_resumes_from_another_form_of_the_data_and_not_from_other_data():
    as_binary(Path("data")), as_images(Path("other"))
    recipe = ("train", "experiment=resnet20_cifar10", "data.batch_size=8", "trainer.epochs=2", "resume=auto")
    harness(*recipe, "run.dir=straight")
    harness(*recipe, "run.dir=run", "trainer.stop_at=4")
    harness(*recipe, "run.dir=run", "trainer.stop_at=9", "data.root=other")
    Image.fromarray(PIXELS[1]).save("other/pictures/train/class 0/00.png")
    assert "The data is not what" in refused(*recipe, "run.dir=run", "data.root=other")
    harness(*recipe, "run.dir=run")
    assert_same("run", "straight")
