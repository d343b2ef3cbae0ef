import codecs
from pathlib import Path

import numpy as np
import pytest
import torch

from harness import InputError
from harness.data.builtin import features, tables

CLEAN = "weight,colour,kind\n1200.5,red,a\n0.25,grün,b\n-3,red,a\n,grün,b\n"


def read(content, **options):
    Path("t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    table = tables.read(Path("t.csv"), ["kind"], options.get("encoding", "utf-8"), options.get("decimal"))
    encoding = features.fit(table, ["weight", "colour"], [], np.arange(len(table.rows)))
    labels, classes = features.targets(table, "kind", None)
    return (
        features.inputs(table, encoding).tolist(),
        labels.tolist(),
        classes,
        features.fingerprint(table, encoding, labels),
    )


def test_numbers_are_standardised_and_categories_get_a_column_each():
    inputs, labels, classes, _ = read(CLEAN)
    assert [row[1:] for row in inputs] == [[0, 1], [1, 0]] * 2 and (labels, classes) == ([0, 1, 0, 1], ["a", "b"])
    assert inputs[3][0] == 0 and torch.tensor(inputs)[:3, 0].std(unbiased=False) == pytest.approx(1)


SAVED = {
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "thousands too": CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
    "quoted thousands": CLEAN.replace("1200.5", '"1,200.5"'),
    "tabs": CLEAN.replace(",", "\t"),
    "a BOM and CRLF": codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").encode(),
    "carriage returns": CLEAN.replace("\n", "\r"),
    "a title": f"Fruit, by kind\n\nkind\n{CLEAN}".replace("Fruit, by kind", "Fruit of each kind"),
    "Excel's sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": CLEAN.replace("\n", "\n\n,,\n"),
    "spaces": CLEAN.replace(",", " , "),
    "a delimiter at each line's end": CLEAN.replace("\n", ",\n"),
    "pandas's index": "".join(f"{index or ''},{line}\n" for index, line in enumerate(CLEAN.splitlines())),
    "NA": CLEAN.replace("\n,grün", "\nNA,grün"),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_file_as_people_save_it_gives_the_clean_files_result(content):
    assert read(content) == read(CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("0.25", "0.2S"), "t.csv, row 3, column weight: '0.2S' is not a usable number"),
        (CLEAN.replace("red,a\n0", "red,\n0"), "row 2, column kind: the target is missing"),
        (CLEAN.replace("0.25", "0,25"), "row 3 has 4 cells, and the header 3"),
        ("weight,colour,kind\n$5,red,a\n$7.50,red,b\n", "are not plain numbers"),
        (CLEAN.encode("cp1252"), "data.encoding=cp1252"),
        (CLEAN.encode("utf-16"), "utf-16"),
        (CLEAN.replace("kind", "Kind"), "It has: weight,colour,Kind"),
        (CLEAN.replace("colour", "weight"), "more than one column named weight"),
        ("weight;colour;kind\n1,200;red;a\n7;red;b\n", "1,200 may be a fraction or thousands"),
    ],
)
def test_what_cannot_be_read_is_named(content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_the_remedies_work():
    assert read(CLEAN.encode("utf-16"), encoding="utf-16") == read(CLEAN)
    assert read("weight;colour;kind\n1,200;red;a\n7;red;b\n", decimal=",")[0][0][0] == -1
