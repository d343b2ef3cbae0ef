"""Pictures, texts and histograms: what they make of their input, and that each is logged once, wherever it goes."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from harness import Histogram, Image, InputError, Text
from harness.evidence import check
from harness.evidence.reports import report
from harness.metrics.media_log import MediaLog
from harness.record import mirror_progress
from harness.record.folder import RunFolder
from harness.training import tasks
from harness.training.evaluating import builtin_samples

from support import PROJECT, TINY, Command, assert_same, flip_bit, harness, seams, tiny, wait_until, waiting_process

DRAWING = ("task=custom", "task._target_=drawing.Task")
SCRIPT = PROJECT / "drawing.py"


def media(run):
    """Return what media.jsonl says, without the attempts. Assert that media/ has exactly the pictures that it lists."""
    entries = [json.loads(line) for line in Path(run, "media.jsonl").read_text().splitlines()]
    listed = [entry["file"] for entry in entries if "file" in entry]
    assert sorted(path.name for path in Path(run).glob("media/*")) == sorted(listed)
    return [{key: value for key, value in entry.items() if key not in ("attempt", "checksum")} for entry in entries]


def steps_of(run, name):
    return [entry["step"] for entry in media(run) if entry["name"] == name]


def board(run):
    """Return a function that gives a tag's events, as TensorBoard's server reads them."""
    return EventAccumulator(f"{run}/tensorboard").Reload().Tensors


def stopped_in_step(step, *words):
    command = Command(*words, FAULTS=f"wait@{step}")
    os.kill(waiting_process(), signal.SIGTERM)
    Path("go").touch()
    command.ends(143)


@pytest.mark.parametrize(
    ("pixels", "options", "expected"),
    [
        (torch.tensor([[0.0, 0.5]], dtype=torch.bfloat16, requires_grad=True), {}, [[[0], [128]]]),
        (np.array([[-1.0, 0.0, 3.0, np.nan]]), {}, [[[0], [64], [255], [0]]]),
        (np.array([[0.0, 9.0]]), {"value_range": (-1, 1)}, [[[128], [255]]]),
        (np.array([[7, 200]]), {}, [[[7], [200]]]),
        (np.array([[True, False]]), {}, [[[255], [0]]]),
        (torch.tensor([1, 2, 3], dtype=torch.uint8).view(3, 1, 1), {}, [[[1, 2, 3]]]),
        (np.array([[[1, 2, 3]]], np.uint8), {}, [[[1, 2, 3]]]),
        (torch.zeros(2, 1, 1, 1), {}, [[[0], [255], [255], [0]]]),
        (PIL.Image.new("RGB", (1, 1), (255, 0, 0)).convert("P"), {}, [[[255, 0, 0]]]),
        (PIL.Image.fromarray(np.array([[0, 60000]], np.uint16)), {}, [[[0], [255]]]),
    ],
)
def test_an_image_reads_each_layout_and_range(pixels, options, expected):
    assert Image(pixels, **options).pixels.tolist() == expected


def test_an_image_keeps_the_values_that_it_was_made_with():
    pixels = torch.zeros(2, 2, dtype=torch.uint8)
    image = Image(pixels)
    pixels += 1
    assert not image.pixels.any()


def test_a_histogram_counts_every_value():
    histogram = Histogram(torch.tensor([0, 1, 4, torch.nan, torch.inf]), bins=2)
    assert (histogram.edges, histogram.counts, histogram.non_finite) == ([0, 2, 4], [2, 1], 2)
    for values in ([], [1e30] * 3, [1.0, np.nextafter(1, 2)], [-1.7e308, 1.7e308]):
        assert sum(Histogram(values).counts) == len(values)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Image(torch.zeros(5)), r"shape \[5\]"),
        (lambda: Image(torch.zeros(2, 5, 8, 8)), r"shape \[2, 5, 8, 8\]"),
        (lambda: Image("cat.png"), "needs real numbers"),
        (lambda: Image([torch.zeros(2, 2), torch.zeros(3, 3)]), "Pass one tensor"),
        (lambda: Image(torch.zeros(2, 2), (1, 1)), "value_range"),
        (lambda: Text(b"bytes"), "needs a string"),
        (lambda: Histogram([1], bins=0), "1 to 512 bins"),
    ],
)
def test_what_is_no_picture_text_or_histogram_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_samples_are_there_once_after_kills_and_stops_and_change_no_bit(straight):
    tiny("run", *DRAWING, "trainer.stop_at=6")  # the extra step is one that draws samples
    assert not Path("run/media.jsonl").exists()
    tiny("run", *DRAWING, "trainer.stop_at=14", FAULTS="kill@9")
    tiny("run", *DRAWING)
    assert set(seams("run")) == {"exact"}
    assert media("run") == media(straight(*DRAWING))
    events = board("run")
    for name in ("inputs", "logits", "../<b>"):
        assert [event.step for event in events(f"samples/{name}")] == [7, 14, 21]
    assert events("samples/inputs")[-1].tensor_proto.string_val[2] == max(Path("run/media").iterdir()).read_bytes()
    assert [event.step for event in events("train/loss")] == list(range(1, 22))

    tiny("plain", *DRAWING, "++eval.samples=false")
    assert_same("run", "plain")
    assert not list(Path("plain").glob("media*"))


def test_samples_that_fail_cost_one_warning_and_not_the_run(straight):
    text = tiny("run", "task=custom", "task._target_=drawing.Forgetful").text
    assert text.count("inputs must be a harness.Image") == 1
    assert_same("run", straight())


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ("epochs", {"epoch/above": [1, 3, 6], "train/within": range(1, 10), "epoch/below": [3, 6, 9]}),
        (
            "steps",
            {"val/above": range(1, 9), **{f"train/{name}": range(1, 10) for name in ("above", "within", "below")}},
        ),
    ],
)
def test_a_script_has_each_picture_once_wherever_it_logs_it(shape, expected):
    harness(SCRIPT, "straight", shape)
    harness(SCRIPT, "run", shape, FAULTS="kill@4", status=-signal.SIGKILL)
    stopped_in_step(6, SCRIPT, "run", shape)
    harness(SCRIPT, "run", shape, FAULTS="kill@8", status=-signal.SIGKILL)
    harness(SCRIPT, "run", shape)
    assert media("run") == media("straight")
    events = board("run")
    for name, steps in expected.items():
        assert steps_of("run", name) == [event.step for event in events(name)] == list(steps)
    assert [event.step for event in events("train/loss")] == list(range(1, 10))
    harness(SCRIPT, "run", shape, LAST_WORD="again")
    assert [entry["text"] for entry in media("run") if "text" in entry] == ["again"]
    assert not check.check(RunFolder(Path("run"))).problems


def test_a_run_without_media_imports_none_of_their_code():
    Path("plain.py").write_text(
        "import sys, torch, support\n"
        "before = set(sys.modules)\n"
        "assert 'harness.metrics.media' not in before\n"
        "model = torch.nn.Linear(4, 1)\n"
        "support.own_loop(model, torch.optim.SGD(model.parameters(), 0.1), 1)\n"
        "print([name for name in set(sys.modules) - before if 'media' in name])"
    )
    assert harness("plain.py").stdout.splitlines()[-1] == "[]"


def test_media_that_the_disk_refuses_wait_and_hold_back_the_checkpoint(monkeypatch, capsys):
    def refuse(path, content):
        raise OSError(errno.ENOSPC, "No space left")

    log = MediaLog(Path("media.jsonl"), Path("media"), Path("set-aside"), attempt=1, step=0)
    with monkeypatch.context() as full_disk:
        full_disk.setattr(Path, "write_bytes", refuse)
        for step in (1, 2):
            log.add(step, {"a": Image(np.eye(2))}, None)
        with pytest.raises(OSError, match="No space"):
            log.durability()()
    log.add(2, {"a": Image(np.eye(3))}, None)
    log.durability()()
    assert [(entry["step"], entry["width"]) for entry in media(".")] == [(1, 2), (2, 3)]
    assert capsys.readouterr().err.count("They wait in memory") == 1


def test_check_and_the_report_name_damage_and_text_stays_text(straight):
    folder = RunFolder(Path(shutil.copytree(straight(*DRAWING), "run")))
    assert not check.check(folder).problems
    picture = min(folder.media.iterdir())
    flip_bit(picture, 50)
    lines = folder.media_index.read_text().splitlines(keepends=True)
    folder.media_index.write_text("".join([lines[0], lines[1].replace("logits", "logics"), *lines[3:], lines[-1]]))
    assert check.check(folder).problems == [
        "media.jsonl has damaged or edited lines: 2.",
        "Media logged more than once: samples/../<b> at step 21 (media.jsonl).",
        "media.jsonl lacks 1 line that it had at step 21.",
        f"Pictures in media/ are damaged or missing: {picture.name}.",
    ]
    report.write([folder], Path("report.html"))
    page = Path("report.html").read_text()
    assert page.count('<img src="data:image/png') == page.count("<polygon points") == 2 and "missing or damaged" in page
    assert "&lt;script&gt;alert(1)&lt;/script&gt; **bold**\n\\x1b[0m" in page
    assert "<script" not in page and "<b>" not in page


def test_media_come_back_from_the_mirror_and_are_mended_from_it(straight):
    url = Path("store").absolute().as_uri()
    words = (*DRAWING, f"run.mirror={url}", "checkpoint.every_steps=10", "checkpoint.keep_best=0")
    command = Command("train", *TINY, "run.dir=first", *words, FAULTS="wait@16")
    waiting_process()
    wait_until(lambda: (mirror_progress.read(RunFolder(Path("first"))) or {}).get("step") == 10)
    command.end_group(), command.wait()
    assert steps_of("first", "samples/inputs") == [7, 14]
    tiny("second", *words)
    assert media("second") == media(straight(*DRAWING))

    flip_bit(min(Path("first/media").iterdir()), 50)
    flip_bit(Path("first/media.jsonl"), 20)
    tiny("first", *words)
    assert media("first") == media("second")
    assert not check.check(RunFolder(Path("first"))).problems
    harness("check", url)


def test_the_gan_shows_its_points_with_no_validation_data():
    harness("train", "experiment=gan", "trainer.epochs=2", "trainer.ema=0.9", "run.dir=run")
    assert steps_of("run", "samples/generated") == steps_of("run", "samples_ema/generated") == [16, 32]
    colours = {colour for _, colour in PIL.Image.open(max(Path("run/media").iterdir())).getcolors()}
    assert len(colours) == 3  # the ground, the real points and the generated ones


def test_a_language_model_on_a_stream_writes_what_it_has_learnt_and_trains_as_without():
    model = ("model=custom", "model._target_=drawing.bigrams", "task=causal_lm", "optimizer=adam", "optimizer.lr=1")
    data = ("data=custom", "data.train._target_=drawing.Alphabet", "data.batch_size=8")
    words = ("train", *model, *data, "trainer.max_steps=20", "eval.every_steps=10")
    harness(*words, "run.dir=run")
    assert [entry["text"] for entry in media("run") if entry["step"] == 20] == ["abcdef", "abcdefghijkl"]
    harness(*words, "run.dir=plain", "++eval.samples=false")
    assert_same("run", "plain")


def test_generated_text_skips_the_padding_and_uses_the_tokenizer_that_the_data_holds():
    class Tokenizer:
        def encode(self, text): ...

        def decode(self, tokens):
            return "-".join(map(str, tokens))

    def count_on(input_ids, attention_mask):
        return 100.0 * torch.nn.functional.one_hot(input_ids + 1, 50)

    batch = {"input_ids": torch.tensor([[0, 0, 7, 3, 9, 9]]), "attention_mask": torch.tensor([[0, 0, 1, 1, 1, 1]])}
    drawn = builtin_samples.of_language_model(tasks.CausalLm(), {"collate": Tokenizer()}, count_on, batch)
    assert drawn["generated"].text == "7-3-4-5"


@pytest.mark.slow
def test_sharded_ranks_draw_together_and_log_once():
    words = ("train", *TINY, *DRAWING, "strategy=fsdp", "trainer.epochs=2")
    assert "samples failed" not in harness(*words, "run.dir=run", ranks=2).text
    assert steps_of("run", "samples/logits") == [7, 14]
    harness(*words, "run.dir=plain", "++eval.samples=false", ranks=2)
    assert_same("run", "plain")
