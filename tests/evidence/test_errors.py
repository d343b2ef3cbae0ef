"""`eval --errors` writes a page whose numbers are those of `predict`, and in which the user's text stays text."""

import csv
import io
import re
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch

from harness.evidence.errors import confusion
from harness.evidence.errors.tally import Tally
from harness.training import tasks

import handed_over
from handed_over import MARKUP
from support import harness, refused


class Page(HTMLParser):
    """The text of each cell of a page's tables by the table's id, the captions, and every tag's attributes."""

    def __init__(self, path="errors.html"):
        super().__init__()
        self.tables, self.captions, self.attributes, self._texts = {}, [], [], None
        self.source = Path(path).read_text()
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.attributes += [(tag, *pair) for pair in attributes]
        if tag == "table":
            self._table = self.tables[dict(attributes)["id"]] = []
        elif tag == "tr":
            self._table.append([])
        elif tag in ("td", "th", "figcaption"):
            self._texts = self.captions if tag == "figcaption" else self._table[-1]
            self._texts.append("")

    def handle_endtag(self, tag):
        if tag in ("td", "th", "figcaption"):
            self._texts = None

    def handle_data(self, data):
        if self._texts is not None:
            self._texts[-1] += data


def predictions(*paths):
    return list(csv.DictReader(io.StringIO(harness("predict", "run", *paths).stdout)))


def test_images_get_a_matrix_by_name_and_the_mislabelled_file_comes_first():
    harness("train", *handed_over.write_pictures("pets"), "run.dir=run")
    assert harness("eval", "run", "--errors", "--json").json["val/accuracy"] == pytest.approx(12 / 13)
    page = Page()
    pairs = Counter((Path(line["file"]).parent.name, line["prediction"]) for line in predictions("pets/val"))
    names = [MARKUP, "cat", "dog"]
    expected = [[true, *(str(pairs[true, predicted]) for predicted in names)] for true in names]
    assert page.tables["confusion"] == [["", *names], *expected]
    assert page.tables["classes"][2:] == [
        ["cat", "5", "100.0%", "80.0%", "88.9%", "dog (1)"],
        ["dog", "4", "80.0%", "100.0%", "88.9%", ""],
    ]
    assert re.fullmatch(
        rf"true cat predicted dog \S+% val/cat/{re.escape(MARKUP)}.png", " ".join(page.captions[0].split())
    )
    sources = [value for _, name, value in page.attributes if name == "src"]
    assert len(sources) == 13 and all(source.startswith("data:image/") for source in sources)
    assert MARKUP not in page.source


def test_a_quantity_gets_a_chart_and_its_worst_rows():
    harness("train", *handed_over.write_houses("houses.csv"), "run.dir=run")
    harness("eval", "run", "--errors", "--split", "train", "-o", "pages/houses.html")
    page = Page("pages/houses.html")
    header, *worst = page.tables["worst"]
    assert header == ["sample", "true", "predicted", "error", "area", "town"] and len(worst) == 24
    table = list(csv.reader(Path("houses.csv").read_text().splitlines(), delimiter=";"))
    predicted = {int(line["row"]): float(line["prediction"]) for line in predictions("houses.csv")}
    errors = []
    for origin, *numbers, area, town in worst:
        row = int(origin.removeprefix("houses.csv, row "))
        true, value, error = (float(number.replace(",", "")) for number in numbers)
        assert [area, town, f"{true:.0f}"] == table[row - 1] and value == pytest.approx(predicted[row], rel=1e-4)
        errors.append(error)
    assert errors == sorted(errors, reverse=True)
    assert "On 48 training samples" in page.source and "<svg" in page.source and MARKUP not in page.source


def test_own_data_is_shown_by_number_and_bad_requests_are_refused(straight):
    accuracy = harness("eval", straight(), "--errors", "--json").json["val/accuracy"]
    assert f"Wrong on {round(19 * (1 - accuracy))} of 19 validation samples" in Page().source
    assert sorted(int(caption.split()[-1]) for caption in Page().captions) == list(range(19))
    assert "Give --split val or train" in refused("eval", straight(), "--errors", "--split", "test")
    assert "ends in .html" in refused("eval", straight(), "--errors", "-o", "errors.png")
    assert "Add --errors" in refused("eval", straight(), "-o", "errors.html")
    harness("eval", straight(), "--errors")
    Path("errors.html").write_text("mine")
    assert "eval did not write it" in refused("eval", straight(), "--errors")
    assert Path("errors.html").read_text() == "mine"


def tally_of(task, *batches):
    tally, model = Tally(), torch.nn.Identity()
    with tally.watching(model):
        for outputs, targets in batches:
            tally.take(task, [model(torch.tensor(outputs)[:, None]), torch.tensor(targets)])
    return tally


@pytest.mark.parametrize("outputs", [([0.2, 0.9], [-3.0, 2.0]), ([0.6, 0.9], [0.1, 0.8])], ids=["logits", "shares"])
def test_one_output_with_targets_of_0_and_1_is_two_classes(outputs):
    batches = list(zip(outputs, ([1.0, 1.0], [0.0, 0.0]), strict=True))
    tally = tally_of(object(), *batches)
    assert tally.kind == "classes" and tally.confusion == {(1, 1): 2, (0, 0): 1, (0, 1): 1}
    assert (tally.worst[0].position, tally.worst[0].true, tally.worst[0].predicted) == (3, 0, 1)
    assert tally_of(tasks.Regress(), *batches).kind == "quantities"
    tally = tally_of(object(), *batches, ([0.5], [9.0]), *batches)
    assert (tally.kind, tally.confusion, tally.worst[0].position, len(tally.worst)) == ("quantities", {}, 4, 9)


@pytest.mark.parametrize("task", [tasks.Classify(), object()])
def test_labels_at_each_position_are_counted_without_the_padding(task):
    labels = torch.tensor([[0, 1, -100, 1], [1, 1, 0, -100], [-100] * 4])
    logits = torch.nn.functional.one_hot(torch.tensor([[0, 1, 1, 1], [0, 0, 0, 0], [0] * 4]), 2).float()
    tally, model = Tally(), torch.nn.Identity()
    with tally.watching(model):
        model(logits.transpose(1, 2) if isinstance(task, tasks.Classify) else logits)
        tally.take(task, [logits, labels])
    assert tally.confusion == {(0, 0): 2, (1, 1): 2, (1, 0): 2}
    assert [(sample.position, round(sample.share_wrong, 2)) for sample in tally.worst] == [(1, 0.67), (0, 0)]


def test_a_matrix_of_many_classes_keeps_the_most_confused():
    pairs = {**{(label, label): 5 for label in range(100)}, (97, 98): 3}
    matrix = confusion.matrix(pairs, [f"c{label}" for label in range(100)])
    assert matrix.names[-2:] == ["c97", "c98"] and matrix.counts[-2][-2:] == [5, 3] and matrix.left_out == 70
