import dataclasses
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, features

from harness import InputError
from harness.checkpoint.notes import Notes
from harness.config.compose import Composer
from harness.config.settings import settings_of, with_defaults
from harness.config.validate import validate
from harness.data.builtin import folders, image_folder, pixels
from harness.launch import single
from harness.record import recipe
from harness.training.inputs import datasets
from harness.training.inputs.description import Inherited

BAR = np.zeros((8, 8))
BAR[2:5] = 1
PHOTO = np.random.RandomState(0).randint(256, size=(37, 50, 3), dtype=np.uint8)


def save(values, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(path)
    return str(path)


def config_for(model=None, **data):
    groups = {"model": "mlp", "task": "auto", "optimizer": "sgd", "scheduler": "constant"}
    settings = {group: {"_kind_": kind} for group, kind in groups.items()}
    settings["data"] = {"_kind_": "image_folder", "root": "pets", "val_fraction": 0.0, **data}
    return validate(with_defaults(settings | ({"model": model} if model else {})))


def load(version=3, inherited=None, **settings):
    return datasets.load(config_for(**settings), torch.device("cpu"), version, inherited)


def run_on(binding, **settings):
    description = dataclasses.asdict(load(**settings).describe(sized=False))
    config = config_for(**settings)
    return Inherited.of(Notes(description=description, recipe=recipe.of(settings_of(config))), config, binding)


@pytest.mark.parametrize(
    ("values", "suffix", "ground", "bar"),
    [
        ((20 + 200 * BAR).astype(np.uint16), "png", 20, 220),
        ((4095 * BAR).astype(np.uint16), "png", 0, 255),
        ((256 + 51200 * BAR).astype(np.uint16), "png", 1, 201),
        ((30000 + 200 * BAR).astype(np.uint16), "tif", 0, 255),
        ((-1000 + 3000 * BAR).astype(np.int32), "tif", 0, 255),
        ((0.5 * BAR).astype(np.float32), "tif", 0, 128),
        (np.dstack([0 * BAR] * 3 + [255 * BAR]).astype(np.uint8), "png", 255, 0),
        (np.dstack([0 * BAR + 255, 255 * BAR]).astype(np.uint8), "png", 0, 255),
    ],
)
def test_an_image_of_any_mode_keeps_its_content(values, suffix, ground, bar):
    path = save(values, f"pets/train/cat/a.{suffix}")
    read = np.asarray(folders.open_image(path, load().image["ranges"]))
    assert read[0, 0].tolist() == [ground] * 3 and read[3, 0].tolist() == [bar] * 3


def test_one_range_serves_all_images_and_one_that_leaves_it_is_named():
    paths = [save((peak * BAR).astype(np.uint16), f"{peak}.png") for peak in (1024, 4095, 60000)]
    ranges = pixels.ranges_of(paths[:2])
    assert [np.asarray(pixels.read(path, ranges)).max() for path in paths[:2]] == [64, 255]
    with pytest.warns(UserWarning, match="60000.png has values from 0 to 60000"):
        pixels.read(paths[2], ranges)


def test_an_older_run_keeps_its_pixels_and_files_and_is_told(capsys):
    path = save((200 * BAR).astype(np.uint16), "pets/train/cat/a.png")
    save(PHOTO, "pets/train/cat/b.jfif")
    splits = load(version=2)
    assert len(splits.train) == 1 and "b.jfif" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="more than 8 bits"):
        assert not np.asarray(pixels.read(path, splits.image["ranges"])).any()


def test_further_formats_are_read_and_whatever_is_passed_over_is_named(capsys):
    names = ["a.jfif", "deeper/b.png", *(["c.avif"] if features.check("avif") else [])]
    for name in (*names, "../loose.png", "../../testing/cat/d.png"):
        save(PHOTO, Path("pets/train/cat", name))
    for name in ("e.heic", "Thumbs.db", ".DS_Store", "._a.jpg"):
        Path("pets/train/cat", name).touch()
    Path("pets/train/empty").mkdir()
    splits = load(size=8)
    assert len(splits.train.first(8)[0]) == len(names)
    warnings = capsys.readouterr().err
    assert all(name in warnings for name in ("e.heic", "loose.png", "empty", "testing"))
    assert not any(name in warnings for name in ("Thumbs", "DS_Store", "._a"))


def test_another_folder_is_read_by_the_runs_classes_and_preprocessing(capsys):
    for name in ("pets/train/cat", "pets/train/dog", "dogs/train/dog", "birds/train/bird"):
        save(PHOTO, f"{name}/a.png")
    own = {"size": 8, "resize": 12, "mean": [0.5]}
    splits = load(root="dogs", inherited=run_on(True, **own), **own)
    assert splits.classes == ["cat", "dog"] and splits.train.first(1)[1].tolist() == [1]
    assert splits.origin("train", 0).file == str(Path("dogs/train/dog/a.png").absolute())
    with pytest.raises(InputError, match="classes that the run lacks: bird"):
        load(root="birds", inherited=run_on(True, **own), **own)

    parent = run_on(False, **own)
    assert load(inherited=parent).image == parent.description.image and "size 8" in capsys.readouterr().out
    assert load(inherited=parent, size=16).image == parent.description.image | {"size": 16, "resize": 24}
    assert load(inherited=parent, preprocessing="settings").image == load().image


@pytest.mark.parametrize("binding", [False, True])
def test_a_typed_default_wins_over_the_parents_value(binding):
    save(PHOTO, "pets/train/cat/a.png")
    parent = run_on(binding, size=8, interpolation="bicubic", mean=[0.5])
    parent = dataclasses.replace(parent, settings=config_for().data)  # as if it had taken those from its own parent
    typed = ["data=image_folder", "data.root=pets", "data.val_fraction=0", "data.size=224"]
    config = Composer().config([*typed, "data.interpolation=bilinear"])
    image = datasets.load(config, torch.device("cpu"), 3, parent).image
    assert image == parent.description.image | {"size": 224, "resize": 224, "interpolation": "bilinear"}
    assert recipe.of(settings_of(config)) == recipe.of(settings_of(Composer().config(typed[:-1])))


def test_a_resume_keeps_the_runs_pins_and_refuses_another_size(monkeypatch):
    def resumed(trained_size, saved_pins, typed_pins):
        monkeypatch.setattr(recipe, "settings_of", lambda _: settings_of(config_for(pinned=saved_pins)))
        newest = SimpleNamespace(notes=Notes(description={"image": {"size": trained_size}}))
        folder = SimpleNamespace(is_run=lambda: True, newest_manifest=lambda: newest, resume_command=str)
        return single._with_remembered(config_for(pinned=typed_pins), folder, ()).data["pinned"]

    assert resumed(224, ["size"], []) == resumed(224, ["size"], ["size"]) == ["size"]
    with pytest.raises(InputError, match=r"has trained with data\.size=128, not 224"):
        resumed(128, [], ["size"])


def prepared_for(model):
    path = save(PHOTO, "pets/train/cat/a.png")
    image = load(model=model, preprocessing="model").image
    ours = image_folder.transform(image)(folders.open_image(path, image["ranges"]))
    assert torch.allclose(torch.from_numpy(pixels.prepare(path, image)), ours, atol=1e-5)
    return ours


def test_a_torchvision_model_gets_its_own_preprocessing():
    from torchvision import models

    ours = prepared_for({"_kind_": "torchvision", "name": "efficientnet_b0", "weights": None})
    assert torch.allclose(ours, models.EfficientNet_B0_Weights.DEFAULT.transforms()(Image.fromarray(PHOTO)), atol=1e-5)
    with pytest.raises(InputError, match=r"data\.preprocessing=settings"):
        load(preprocessing="model")


def test_a_timm_model_gets_its_own_preprocessing():
    timm = pytest.importorskip("timm")
    ours = prepared_for({"_target_": "timm.create_model", "model_name": "resnet10t"})
    own = timm.data.resolve_data_config(timm.get_pretrained_cfg("resnet10t").to_dict())
    assert own["interpolation"] == "bicubic"
    assert torch.allclose(ours, timm.data.create_transform(**own)(Image.fromarray(PHOTO)), atol=1e-5)
