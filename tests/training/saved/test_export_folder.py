"""`export --format` writes a folder that gives, without the harness, what the harness gives."""

import csv
import importlib.util
import io
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import harness as package
from harness.data.builtin import folders
from harness.runtime.errors import InputError, RunError
from harness.training.export import card, compare, destination, graphs, reference
from harness.training.export.standalone import predict
from harness.training.saved import inference

import handed_over
from support import ROOT, Command, contents, harness, python, refused, rows, tiny

needs_onnx = pytest.mark.skipif(not importlib.util.find_spec("onnxruntime"), reason="needs the extra `onnx`")


def without(modules, code, cwd):
    """Run code in a new interpreter in which these modules, and the tests' own, cannot be imported."""
    return python("-c", f"import sys; sys.modules.update(dict.fromkeys({modules}))\n{code}", cwd=cwd, PYTHONPATH="")


def loaded(folder):
    """Return an export's model, loaded into this process, which is far cheaper than a new one."""
    spec = importlib.util.spec_from_file_location("predict", Path(folder, "predict.py"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.Model()


def predicted_by_harness(*arguments):
    return list(csv.DictReader(io.StringIO(harness("predict", *arguments).stdout)))


@pytest.mark.slow
@needs_onnx
def test_onnx_labels_raw_images_as_predict_does_without_harness_or_torch(tmp_path):
    harness("train", *handed_over.write_pictures("pets"), "run.dir=run")
    text = harness("export", "run", "--format", "onnx", "-o", "out put").text
    assert "on 13 samples (the run's images in val/): all labels are equal" in text
    for path in (Path.cwd(), ROOT):
        assert not any(str(path).encode() in data for data in contents("out put").values())

    images = str(Path("pets/train").absolute())
    code = f"import predict; sys.argv[1:] = [{images!r}]; predict.main()"
    exported = list(csv.DictReader(io.StringIO(without(["harness", "torch"], code, "out put"))))
    expected = predicted_by_harness("run", images)
    assert len(exported) == 36 and list(exported[0]) == list(expected[0])
    for line, wanted in zip(exported, expected, strict=True):
        assert (line["file"], line["prediction"]) == (wanted["file"], wanted["prediction"])
        assert float(line["p(cat)"]) == pytest.approx(float(wanted["p(cat)"]), abs=1e-5)

    readme = Path("out put/README.md").read_text()
    assert "`work/run` at step 12" in readme
    assert float(re.search(r"`val/loss` \| (\S+)", readme)[1]) == pytest.approx(rows("run")[-1]["val/loss"], rel=1e-5)
    assert f"`{handed_over.MARKUP}`" in readme
    Path("out put/photos").symlink_to(images)
    assert "0.png dog" in without(["harness", "torch"], re.search("```python(.*?)```", readme, re.S)[1], "out put")

    # The comparison notices a preprocessing that is slightly off, and class names in another order.
    run = inference.trained("run", False, False, "cpu")
    expected = reference.of(run, None, [], None, tmp_path)
    right = json.loads(Path("out put/preprocessing.json").read_text())
    faults = {
        "outputs are off": {"image": {**right["image"], "interpolation": "bicubic"}},
        "where predict says": {"classes": right["classes"][::-1]},
    }
    for complaint, change in faults.items():
        Path("out put/preprocessing.json").write_text(json.dumps({**right, **change}))
        with pytest.raises(RunError, match=complaint):
            compare.with_reference(Path("out put"), expected, compare.TOLERANCE, tmp_path, "")


@pytest.mark.slow
def test_pt2_reads_a_table_by_its_columns_names_and_needs_no_training_data():
    harness("train", *handed_over.write_houses("houses.csv"), "run.dir=run", "trainer.ema=0.5")
    Path("houses.csv").unlink()
    assert "a made-up table" in harness("export", "run", "--format", "pt2", "--ema", "-o", "out").text
    scores = json.loads(Path("out/export.json").read_text())["scores"]
    assert {key.partition("/")[0] for key in scores} == {"val_ema"}

    Path("new.csv").write_text("Houses for sale\n\nid;town;area\n1;Köln;80,5\n2;Bonn;\n3;Köln;1.200,0\n")
    model = loaded("out")
    with pytest.warns(UserWarning, match="town has unknown values.*Bonn"):
        exported = list(model.predict("new.csv", batch_size=2))
    expected = predicted_by_harness("run", "new.csv", "--ema")
    assert [line["row"] for line in exported] == [int(line["row"]) for line in expected] == [4, 5, 6]
    values = [float(line["prediction"]) for line in expected]
    assert [line["prediction"] for line in exported] == pytest.approx(values, rel=1e-6)

    printed = Command("out/predict.py", "new.csv", PYTHONPATH=str(Path("out").absolute())).ends().text
    assert "\nWarning: town has unknown values" in printed and "UserWarning" not in printed

    bad_tables = {"town\nKöln\n": "names all", 'town;area\n"Köln;1\nKöln;2\n': "quotes", "town;area\nKöln;big\n": "big"}
    for table, complaint in bad_tables.items():
        Path("bad.csv").write_text(table)
        with pytest.raises(ValueError, match=complaint):
            list(model.predict("bad.csv"))


@pytest.mark.slow
@pytest.mark.long
def test_own_model_at_a_recomputed_step_keeps_its_keywords_and_outputs():
    own = ("model._target_=handed_over.TwoHeads", "task=custom", "task._target_=handed_over.OfTwoHeads")
    tiny("run", *own)
    tiny("short", *own, "trainer.stop_at=3")
    harness("export", "run", "--step", "3", "--format", "pt2", "-o", "out")
    about = json.loads(Path("out/export.json").read_text())
    assert about["step"] == 3 and list(about["scores"]) == ["val/loss"]
    assert about["inputs"][0]["shape"] == ["batch", 3, 8, 8]
    model = loaded("out")
    for size in (1, 40):
        images = torch.randn(size, 3, 8, 8)
        expected = package.load("short")(images, scale=2.0)
        outputs = model(image=images.numpy())
        assert outputs.keys() == expected.keys()
        assert all(np.array_equal(outputs[name], expected[name].detach()) for name in outputs)


def test_the_card_of_a_table_names_the_column_whose_classes_are_predicted():
    about = {"predicts": "classes"}
    preprocessing = {"classes": ["red", "white"], "table": {"target": "colour"}}
    assert "these classes of `colour`" in card._outputs(about, preprocessing)


def test_a_model_that_cannot_be_traced_gets_a_short_error_and_leaves_nothing():
    tiny("run", "model._target_=handed_over.Branching", "trainer.epochs=1")
    text = harness("export", "run", "--format", "pt2", "-o", "out", status=1).text
    assert "must not branch" in text and len(text.splitlines()) < 10
    assert [path.name for path in Path().iterdir()] == ["run"]


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("peft"), reason="needs the extra `ecosystem`")
def test_pretrained_is_the_adapter_alone_and_reads_text():
    data = [f"data.{split}._target_=handed_over.sentences" for split in ("train", "val")]
    model = ("model._target_=handed_over.adapted", "+model.base=base", "task=causal_lm", "trainer.epochs=1")
    tiny("run", *data, *model, "data.collate_fn={_target_:handed_over.padding}", "optimizer.lr=1", HF_HUB_OFFLINE="1")
    harness("export", "run", "--format", "pretrained", "-o", "out", HF_HUB_OFFLINE="1")
    (weights,) = Path("out").rglob("*.safetensors")
    assert all("lora_" in name for name in safetensors.torch.load_file(weights))

    Path("texts.txt").write_text("red is not blue\n\ngreen\n")
    first, second = loaded("out").predict("texts.txt")
    trained = package.load("run")
    with torch.no_grad():
        logits = trained(input_ids=torch.tensor([[2, 5, 6, 4]])).logits[0]
        with trained.disable_adapter():
            assert not torch.allclose(logits, trained(input_ids=torch.tensor([[2, 5, 6, 4]])).logits[0], atol=1e-4)
    assert np.allclose(first["output"], logits, atol=1e-6)
    assert first["prediction"] == handed_over.WORDS[logits[-1].argmax()] and second["line"] == 3


def test_requests_that_cannot_be_met_are_refused(straight):
    export = ("export", straight())
    assert "Use --format onnx or --format pt2" in refused(*export, "--format", "pretrained", "-o", "out")
    assert "Give -o model." in refused(*export, "--format", "onnx", "-o", "model.onnx")
    assert "add --format" in refused(*export, "-o", "model.onnx")
    assert "Add --format" in refused(*export, "-o", "model.pt", "--compare-on", ".")
    assert "Drop --compare-on" in refused(*export, "--format", "pt2", "-o", "out", "--compare-on", ".")
    assert not list(Path().iterdir())


def test_onnx_without_its_extra_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(InputError, match=r"onnxruntime.*--extras onnx"):
        graphs.require_onnx()


def test_only_an_unchanged_export_is_replaced():
    def export(name):
        with destination.replacing(Path("out")) as folder:
            (folder / name).write_text("weights")
            destination.seal(folder, {"name": "pets"})

    export("model.onnx")
    export("model.pt2")
    assert sorted(map(str, Path().rglob("*"))) == ["out", "out/export.json", "out/model.pt2"]
    shutil.copytree("out", "clean")
    renamed = Path("out/export.json").read_text().replace("pets", "cats")
    changes = [("notes.txt", "mine"), ("model.pt2", "mine"), ("export.json", "mine"), ("export.json", renamed)]
    for name, text in changes:
        Path("out", name).write_text(text)
        before = contents(".")
        with pytest.raises(InputError, match="new folder"):
            export("model.onnx")
        assert contents(".") == before
        shutil.rmtree("out")
        shutil.copytree("clean", "out")


def test_an_export_lists_the_images_that_predict_lists():
    for name in ("photos/a.png", "photos/@eaDir/a.png/thumb.jpg", "photos/.cache/b.png", "elsewhere/c.png"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    Path("photos/linked").symlink_to(Path("elsewhere").absolute())
    Path("photos/loop").symlink_to(Path("photos").absolute())
    with pytest.warns(UserWarning, match="Passing over 1"):
        listed = predict._images_under(Path("photos"))
    assert listed == [Path("photos/a.png"), Path("photos/linked/c.png")]
    assert list(map(str, listed)) == folders.images_under(Path("photos"))
