import codecs
import csv
import dataclasses
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

from harness import InputError
from harness.config import compose, groups
from harness.config.settings import options_of, with_defaults
from harness.config.validate import validate
from harness.data.builtin import cells
from harness.training.export.standalone import predict
from harness.training.inputs import table_splits
from harness.training.inputs.description import Inherited
from harness.training.inputs.splits import Splits
from harness.training.saved import inference

CLEAN = "weight,colour,kind\n1200.5,red,a\n0.25,grün,b\n-3,red,a\n,grün,b\n"


def load(content, classify=None, inherited=None, version=3, **settings):
    Path("t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    given = {"_kind_": "csv", "path": "t.csv", "target": "kind", "val_fraction": 0, **settings}
    splits = Splits("csv", ".", torch.device("cpu"), version)
    table_splits.add(splits, groups.Csv(**options_of(with_defaults({"data": given})["data"])), classify, inherited)
    return splits


def read(content, **options):
    splits = load(content, **options)
    inputs, labels = splits.train.first(len(splits.train))
    return inputs.tolist(), labels.tolist(), splits.classes, splits.fingerprint["content"]


def table(**columns):
    columns.setdefault("kind", ["ab"[row % 2] for row in range(len(next(iter(columns.values()))))])
    return "".join("\t".join(map(str, row)) + "\n" for row in [columns, *zip(*columns.values(), strict=True)])


def run_on(content, binding=True, skips_layers=False, **settings):
    """What a checkpoint holds of a table, after its way through JSON."""
    description = load(content, **settings).describe(sized=True)
    saved = json.loads(json.dumps(dataclasses.asdict(description)))
    return Inherited(type(description)(**saved), settings, binding, skips_layers)


def predicted(content, run, version=3):
    Path("new.csv").write_text(content, encoding="utf-8")
    return table_splits.read_as_run(Path("new.csv"), run.description, "utf-8", None, version)[1].dense().tolist()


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
    "spaces after quotes": CLEAN.replace("red,", '"red" ,'),
    "a delimiter at each line's end": CLEAN.replace("\n", ",\n"),
    "pandas's index": "".join(f"{index or ''},{line}\n" for index, line in enumerate(CLEAN.splitlines())),
    "NA": CLEAN.replace("\n,grün", "\nNA,grün"),
    "dollars": CLEAN.replace("1200.5", '"$1,200.50"').replace("0.25", "$0.25").replace("-3", "($3.00)"),
    "euros": re.sub(r"(\d);", r"\1 €;", CLEAN.replace(",", ";").replace(".", ",")),
    "a unit": re.sub(r"(\d),", r"\1 kg,", CLEAN),
    "percent": re.sub(r"(\d),", r"\1%,", CLEAN),
    "decomposed accents": CLEAN.replace("ü", "u\u0308", 1),
    "a total": CLEAN + "1197.75,Total,\n",
    "a total without a label": CLEAN + "1197.75,,\n",
    "a total and an average": CLEAN + "1197.75,Total,x\n399.25,Average,x\n",
    "a subtotal": CLEAN.replace("-3,", "1200.75,Subtotal,a\n-3,"),
    "a subtotal of one row": CLEAN.replace("0.25,", "1200.5,Subtotal,a\n0.25,") + "-2.75,Subtotal,a\n",
    "a repeated header": CLEAN.replace("-3,", "weight,colour,kind\n-3,"),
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
        (table(weight=["5 kg", "7 kg", "80 g"]), "row 4, column weight: '80 g' is not a usable amount in kg"),
        (table(weight=["1.5k", "7k", "950"]), "'950' is not a usable amount in k"),
        (table(weight=["$5", "$7", "€8"]), "'€8' is not a usable amount"),
        (CLEAN.replace("grün,b", 'grün,"b', 1), "row 3 opens a quote that takes in the next 2 lines"),
        (CLEAN.replace("red", '"red', 1).replace("grün", '"grün"'), "row 2 opens a quote"),
        (CLEAN.replace("red,a", 'red,"a', 1) + "1,red,a\n" * 20000, "row 2: field larger"),
        (table(day=["01/02/2024", "03/04/2024"]), "may begin with the day or the month"),
        (table(weight=[1, 2], kind=["2024-01-01", "2024-01-02"]), "The target kind of t.csv holds dates"),
        (table(weight=[1, 2], kind=["EU", "NA"]), "If NA is a class, add 'data.missing=\\[\\]'"),
        (CLEAN.encode("cp1252"), "data.encoding=cp1252"),
        (CLEAN.encode("utf-16"), "utf-16"),
        (CLEAN.replace("kind", "Kind"), "It has: weight,colour,Kind"),
        (CLEAN.replace("colour", "weight"), "more than one column named weight"),
        ("weight;colour;kind\n1,200;red;a\n7;red;b\n", "1,200 may be a fraction or thousands"),
        ("motor;km;kind\n2.0 TDI;950;a\n1.6 TDI;12.500;b\n", "12.500 may be a fraction or thousands"),
        (table(motor=["2,0 TDI", "1,6 TDI"], km=[950, "12.500"]), "12.500 may be a fraction or thousands"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_what_cannot_be_read_is_named(content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SAVED["a total"], "Passing over row 6 of t.csv, which is a total"),
        (CLEAN + "7,Total,a\n", "'Total' is read as a sample"),
        (CLEAN.replace("kind\n", "kind\n1197.75,Total,a\n"), "row 2, column colour: 'Total' is read as a sample"),
        (table(part=[*"abcd", "Sum", *"abcd", "Sum"], size=[1, 2, 3, 4, 5] * 2), "11, column part: 'Sum' is read as"),
        (CLEAN.replace("red", '"red', 1).replace("grün", 'grün"', 1), "row 2 opens a quote"),
        (table(zip=["01234", "99501"]), "01234 is read as a number. If the column holds codes"),
        (table(id=range(60)), "id counts the rows"),
        (table(region=["EU", "NA"]), "NA counts as missing"),
        (table(colour=["red", "Red"]), "kept apart: 'Red' and 'red'"),
        (table(colour=["red", "red."]), "kept apart: 'red' and 'red.'"),
        (table(weight=[1, 2], note=["", ""]), "note of t.csv is empty"),
        (table(time=[f"{hour}:30" for hour in range(12)]), "Each is read as a category"),
        (table(net=["4G", "5G"] * 4), "Each is read as a category"),
        (table(weight=[5, 1] * 6, kind=["1.1", "1.10", "1.2"] * 4), "If they are labels, add task=classify"),
    ],
    ids=lambda value: value[-30:],
)
def test_what_may_be_misread_gets_a_warning(content, message, capsys):
    read(content)
    assert message in capsys.readouterr().err


def test_a_clean_table_gets_no_warning(capsys):
    note = '"soft,\nand ripe"'
    rows = len(load(f"weight,eclipse,note,kind\n1,total,{note},a\n2,partial,,b\n3,total,,a\n6,partial,,b\n").train)
    assert rows == 4 and not capsys.readouterr().err


def test_the_remedies_work():
    assert read(CLEAN.encode("utf-16"), encoding="utf-16") == read(CLEAN)
    assert read("weight;colour;kind\n1,200;red;a\n7;red;b\n", decimal=",")[0][0][0] == -1
    splits = load(table(weight=[1, "NA"], region=["NA", "EU"], kind=["EU", "NA"]), missing=[])
    assert splits.classes == splits.encoding["region"]["categories"] == ["EU", "NA"]


def test_one_error_names_all_troublesome_columns_and_its_last_line_cures_them():
    content = table(
        old=range(60),
        **{"order id": [f"x{row}" for row in range(60)]},
        doors=[2, 4, "5+"] * 20,
        weight=[1.5, 2.5, "-"] * 20,
        day=["01/02/2024", "03/04/2024"] * 30,
    )
    with pytest.raises(InputError) as raised:
        load(content, drop=["old"])
    *faults, together = str(raised.value).splitlines()
    assert len(faults) == 4
    parsed = compose.parse(shlex.split(together.removeprefix("Together: ")))
    cured = load(content, **{cure.key_or_group.removeprefix("data."): cure.value() for cure in parsed})
    assert list(cured.encoding) == ["doors", "weight", "day"] and cured.encoding["weight"]["mean"] == 2


@pytest.mark.parametrize(
    "dates",
    [
        ["2024-01-31", "2024-02-02"],
        ["31/01/2024", "02/02/2024"],
        ["1/31/24", "2/2/24"],
        ["31.01.2024", "02.02.2024"],
        ["31-Jan-2024", "February 2, 2024"],
        ["2024-01-31T01:00:00+01:00", "2024-02-02 12:00 AM"],
    ],
)
def test_dates_are_points_in_time(dates):
    column = load(table(day=dates)).encoding["day"]
    assert (column["mean"], column["std"]) == (19754, 1)


@pytest.mark.parametrize(
    ("texts", "classify", "classes", "labels"),
    [
        (["10", "9.0", "9"], None, ["9", "10"], [1, 0, 0]),
        (["007", "7", "010"], None, ["007", "7", "010"], [0, 1, 2]),
        (["1.1", "1.10", "1.2"], True, ["1.1", "1.10", "1.2"], [0, 1, 2]),
        (["1E3", "2E1", "1E3"], None, ["2E1", "1E3"], [1, 0, 1]),
        (["$5", "$7.50", "$5"], None, None, [[5], [7.5], [5]]),
    ],
)
def test_a_target_keeps_its_labels_apart_and_its_amounts_as_numbers(texts, classify, classes, labels):
    assert read(table(weight=[4, 1, 2], kind=texts), classify=classify)[1:3] == (labels, classes)


def test_a_column_that_starts_empty_holds_numbers():
    assert load(table(late=[""] * 2500 + [1.5, 2.5])).encoding["late"] == {"mean": 2, "std": 0.5}


def test_memory_follows_the_cells_and_not_the_categories():
    codes = [f"c{row:05}" for row in range(10_000)]  # as one matrix they would take 400 MB
    splits = load(table(code=codes, weight=[1, 3] * 5_000), categorical=["code"])
    source = splits.train.source
    inputs, labels = next(source.batches(np.array([7, 9_999]), [slice(None)], 0))
    assert inputs.nonzero().tolist() == [[0, 7], [0, 10_000], [1, 9_999], [1, 10_000]] and labels.tolist() == [1, 1]
    assert not hasattr(source, "tensors") and torch.equal(source[7][0], inputs[0])
    assert splits.labels()[:3].tolist() == [0, 1, 0]


def test_another_table_is_read_by_the_runs_columns_categories_scale_and_classes(capsys):
    run = run_on(CLEAN)
    inputs, labels, classes, _ = read("kind;colour;note;weight\nb;grün;x;0,25\n", inherited=run)
    assert (inputs, labels, classes) == ([read(CLEAN)[0][1]], [1], ["a", "b"])
    assert "Passing over the columns note" in capsys.readouterr().err
    with pytest.raises(InputError, match="classes that the run lacks: c"):
        read(CLEAN.replace(",b", ",c"), inherited=run)
    with pytest.raises(InputError, match="takes the columns colour"):
        read(CLEAN.replace("colour", "shade"), inherited=run)


def test_init_from_learns_anew_only_what_does_not_suit_and_says_so(capsys):
    run = run_on(CLEAN, binding=False)
    assert read("colour,weight,kind\ngrün,0.25,b\n", inherited=run)[:3] == ([read(CLEAN)[0][1]], [1], ["a", "b"])
    other = load(CLEAN.replace(",b", ",c"), inherited=run)
    assert other.classes == ["a", "c"] and "init_skip" in capsys.readouterr().err
    assert list(load(CLEAN.replace("colour", "shade"), inherited=run).encoding) == ["weight", "shade"]
    assert "learnt anew" in capsys.readouterr().err


def test_the_runs_decimal_mark_and_date_order_settle_what_a_new_file_leaves_open():
    run = run_on("weight;day;kind\n0,5;31.01.2024;a\n2,5;02.02.2024;b\n")
    assert predicted("weight;day\n1,500;01.02.2024\n", run) == [[0, 0]]
    assert predicted("day,weight\n2024-02-01,1.5\n", run) == [[0, 0]]
    run = run_on(table(km=["1.000", "3.000"], age=["0,5", "1,5"]))
    assert predicted("km;age\n2.000;1\n", run) == predicted("km\tage\n2.000\t1\n", run) == [[0, 0]]


def test_a_category_is_found_under_another_spelling_and_an_unknown_one_is_named(capsys):
    run = run_on(table(branch=["1", "2.0", "2", "007"]), categorical=["branch"])
    assert run.description.encoding["branch"]["categories"] == ["007", "1", "2"]
    assert predicted("branch\n1.0\n2\n7\n9\n", run) == [[0, 1, 0], [0, 0, 1], [1, 0, 0], [0, 0, 0]]
    assert "count as missing: 9" in capsys.readouterr().err


def test_the_reader_that_needs_no_harness_gives_the_runs_inputs():
    content = table(price=["$5", "$7.50", ""], day=["31/01/2024", "NA", "01/02/2024"], colour=["red", "?", "blue"])
    description = run_on(content).description
    rows = list(csv.DictReader(content.splitlines(), delimiter="\t"))
    encoded = cells.encode(rows, description.encoding, description.table["decimal"], description.table["missing"])
    assert torch.tensor(encoded).tolist() == read(content)[0]


def test_an_older_run_keeps_its_reading():
    content = table(branch=["2", "2.0", "1", "Total"], day=["2024-01-01"] * 4, kind=["07", "7", "1.0", "1"])
    splits = load(content, version=2, categorical=["branch"])
    assert splits.encoding == {
        "branch": {"categories": ["1", "2", "2.0", "Total"]},
        "day": {"categories": ["2024-01-01"]},
    }
    assert splits.classes == ["1", "07"]
    with pytest.raises(InputError, match=r"run\.data_version=3"):
        load(content, version=2, missing=[])


def test_predict_keeps_an_older_runs_rows_spellings_and_decimal_mark():
    run = run_on("weight;colour;kind\n0;Red;a\n2;blue;b\n", version=2, decimal=",")
    content = 'weight,colour\n1.000,Red\n2,red\n1002,Total\n3,"blue\n4,blue\n'
    Path("new.csv").write_text(content)
    kinds = {"model": "mlp", "task": "auto", "optimizer": "sgd", "scheduler": "constant"}
    settings = {group: {"_kind_": kind} for group, kind in kinds.items()}
    config = validate({**settings, "data": {"_kind_": "csv", "path": "t.csv", "target": "kind", "decimal": ","}})
    trained = inference.Trained(torch.nn.Identity(), config, run.description, torch.device("cpu"), 2)
    ((_, inputs),) = inference.inputs(trained, [Path("new.csv")])
    assert inputs.tolist() == [[999, 1, 0], [1, 0, 0], [1001, 0, 0], [2, 0, 0]]
    assert cells.encode([{"weight": "2", "colour": "red"}], run.description.encoding, exact=True) == [[1, 0, 0]]


@pytest.mark.parametrize("settling", [{"size": ["1,5", "2"]}, {"price": ["1,50 €", "2 €"]}])
def test_numbers_and_money_settle_another_columns_decimal_mark(settling):
    assert load(table(motor=["2.0 TDI", "1.6 TDI"], km=[950, "12.500"], **settling)).table["decimal"] == ","


def test_a_number_that_means_missing_may_be_spelled_in_another_way():
    content = table(weight=["1", "3", "-999.0"], code=["007", "-999.0", "7.0"])
    splits = load(content, missing=[-999, 7], categorical=["code"])
    assert splits.encoding == {"weight": {"mean": 2, "std": 1}, "code": {"categories": ["007"]}}
    assert cells.encode([{"weight": "-999,00", "code": "7"}], splits.encoding, ",", ["-999", "7"]) == [[0, 0]]


def test_an_export_settles_the_decimal_mark_as_predict_does(monkeypatch):
    monkeypatch.setattr(predict, "_module", lambda name: cells)
    run = run_on("weight;colour;kind\n0,5;red;a\n2,5;red;b\n").description

    def mark(content):
        Path("new.csv").write_text(content)
        rows, delimiter = predict._read_csv(Path("new.csv"), list(run.encoding), "utf-8")
        return predict._decimal_mark(Path("new.csv"), list(rows.values()), run.encoding, delimiter, run.table)

    assert mark("weight;colour\n1.500;red\n") == "," and mark("weight,colour\n1.500,red\n") == "."
    with pytest.raises(ValueError, match=r"1,500 may be a fraction.*--decimal"):
        mark('weight,colour\n"1,500",red\n')
