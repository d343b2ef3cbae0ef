"""This module makes the splits of `data=csv`, and reads further tables by a run's encoding."""

import dataclasses
from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch

from harness.config import groups
from harness.config.settings import DATA_ROOT
from harness.data import order, sources
from harness.data.builtin import cache, cells
from harness.data.builtin.tabular import columns, features, older_runs, tables, target, totals
from harness.data.builtin.tabular.tables import Table
from harness.data.builtin.tabular.troubles import Troubles
from harness.runtime import console
from harness.runtime.errors import InputError
from harness.training.inputs import folds
from harness.training.inputs.description import CAREFUL_READING, Description, Inherited
from harness.training.inputs.splits import Split, Splits

_MOST_INPUTS_PER_CELL = 4  # up to this, all rows are kept as the model takes them, which makes batches quickest


def add(splits: Splits, options: groups.Csv, classify: bool | None, inherited: Inherited | None) -> None:
    """Add the splits of a CSV file. If `classify` is None, the target column decides whether it has classes."""
    is_older = splits.version < CAREFUL_READING
    if is_older and (options.missing is not None or options.date_order):
        raise InputError(
            "This run reads tables by older rules, without data.missing and data.date_order. "
            f"To use them, add run.data_version={CAREFUL_READING} to a fork of it."
        )
    path = Path(options.path.replace(DATA_ROOT, options.root)).expanduser()
    table = tables.read(path, [options.target], options.encoding, lenient=is_older)
    names = _input_columns(table, options, inherited)
    encoding = _inherited_encoding(table, names, options, inherited) if inherited else None
    run = inherited.description if inherited and encoding else None
    table = _with_format(table, list(encoding or names), options, run, is_older)

    troubles = Troubles(vars(options))
    classify = options.target in options.categorical or classify
    read_target = _older_target if is_older else _target
    kind, labels = read_target(table, options.target, classify, inherited, troubles)
    rows = _rows_by_split(len(table.rows), options, labels if kind.classes else None)
    if encoding is None and is_older:
        encoding = older_runs.encoding(table, names, options.categorical, rows["train"])
    elif encoding is None:
        encoding = columns.learn(table, names, options.categorical, options.date_order, rows["train"], troubles)
        troubles.raise_any()
    parsed = features.parsed(table, encoding, troubles, exact=is_older)
    troubles.raise_any()
    assert labels is not None

    splits.text = table
    splits.encoding = encoding
    splits.classes = kind.classes
    splits.table = {
        "target": options.target,
        "target_unit": kind.unit,
        "decimal": table.known_decimal,
        "delimiter": table.delimiter,
        "missing": list(table.missing),
    }
    if not kind.classes:
        values = labels.double().numpy()[rows["train"]]
        splits.target_scale = [float(values.mean()), float(values.std()) or 1.0]
        if inherited and inherited.is_binding:
            splits.target_scale = inherited.description.target_scale or splits.target_scale
    # The hash ignores how a number is spelled. It comes before standardising, which another machine might round apart.
    if is_older:
        splits.fingerprint["content"] = older_runs.fingerprint(table, encoding, parsed, labels)
    else:
        splits.fingerprint["content"] = cache.fingerprint([*parsed.values(), labels.numpy()])
    source = _source(features.inputs(parsed, encoding), labels, splits.device)
    splits.named.update({name: Split(source, chosen) for name, chosen in rows.items()})


def read_as_run(
    path: Path, run: Description, text_encoding: str, decimal: str | None, version: int
) -> tuple[Table, features.Inputs]:
    """Read a table that needs no target by a run's encoding, and return it with the model's inputs.

    `version` is the run's data_version. Under the older rules each row is a sample, and each spelling a category.
    """
    is_older = version < CAREFUL_READING
    encoding = run.encoding or {}
    table = tables.read(path, list(encoding), text_encoding, alone=len(encoding) == 1, lenient=is_older)
    if absent := [name for name in encoding if name not in table.columns]:
        raise InputError(f"{path} lacks the columns {console.some(absent)}. Add them.")
    if is_older and not decimal and not (run.table and run.table["decimal"]):
        decimal = older_runs.decimal_mark(table)
    decimal = decimal or _decimal_mark(table, list(encoding), _categorical_in(run), run)
    missing = tuple(run.table["missing"]) if run.table else cells.MISSING
    table = dataclasses.replace(table, known_decimal=decimal, missing=missing)
    if not is_older:
        table = totals.samples_of(table)
    troubles = Troubles()
    parsed = features.parsed(table, encoding, troubles, exact=is_older)
    troubles.raise_any()
    return table, features.inputs(parsed, encoding)


def _input_columns(table: Table, options: groups.Csv, inherited: Inherited | None) -> list[str]:
    """Return the columns that the settings leave to predict from. A run's next table may lack those that it drops."""
    dropped_before = inherited.settings.get("drop", ()) if inherited else ()
    named = [name for name in (*options.drop, *options.categorical) if name not in dropped_before]
    if unknown := [name for name in named if name not in table.columns]:
        has = console.some(table.columns, 40)
        raise InputError(f"{table.path} has no column {console.some(unknown)}. It has: {has}.")
    names = [name for name in table.columns if name not in (options.target, *options.drop)]
    if not names:
        raise InputError(f"No column of {table.path} is left to predict from. Shorten data.drop.")
    return names


def _inherited_encoding(
    table: Table, names: list[str], options: groups.Csv, inherited: Inherited
) -> cells.Encoding | None:
    """Return the run's encoding if it suits the table. If not, refuse, or return None where a new one may be learnt."""
    encoding = inherited.description.encoding
    if not encoding:
        return None
    extra = [name for name in names if name not in encoding]
    fault = None
    if absent := [name for name in encoding if name not in names]:
        fault = f"The run's model takes the columns {console.some(absent)}, which {table.path} or data.drop leaves out."
    elif changed := [name for name in options.categorical if "mean" in encoding.get(name, ())]:
        fault = f"The run's model takes {console.some(changed)} as numbers, and data.categorical names them."
    elif extra and inherited.skips_layers:
        fault = f"The run's model does not take the columns {console.some(extra)}."
    if fault and inherited.is_binding:
        raise InputError(f"{fault} Put that right, or start from its weights with init_from= and init_skip=.")
    if fault:
        console.warn(f"{fault} So the encoding is learnt anew, and the first layer's weights no longer suit it.")
        return None
    if unused := [name for name in extra if name not in inherited.settings.get("drop", ())]:
        console.warn(f"Passing over the columns {console.some(unused)} of {table.path}, which the run's model lacks.")
    if not options.date_order:
        return encoding
    return {
        name: column | {"date": options.date_order} if "date" in column else column for name, column in encoding.items()
    }


def _categorical_in(run: Description) -> list[str]:
    return [name for name, column in (run.encoding or {}).items() if "categories" in column]


def _decimal_mark(table: Table, names: list[str], categorical: Collection[str], run: Description | None) -> str | None:
    numeric = [name for name in names if name not in categorical]
    return tables.decimal_mark(
        table, numeric, [name for name in names if name in categorical], run.table if run else None
    )


def _with_format(table: Table, names: list[str], options: groups.Csv, run: Description | None, is_older: bool) -> Table:
    """Return the table with its decimal mark and its words for missing values, and without rows that are no samples."""
    if is_older:
        return dataclasses.replace(table, known_decimal=options.decimal or older_runs.decimal_mark(table))
    missing: Collection[str] = tuple(run.table["missing"]) if run and run.table else cells.MISSING
    if options.missing is not None:
        missing = [str(word).lower() for word in options.missing]
    categorical = [*options.categorical, *(_categorical_in(run) if run else ())]
    decimal = options.decimal or _decimal_mark(table, [*names, options.target], categorical, run)
    return totals.samples_of(dataclasses.replace(table, known_decimal=decimal, missing=missing))


def _rows_by_split(count: int, options: groups.Csv, classes: torch.Tensor | None) -> dict[str, np.ndarray]:
    """Return the indices of each split's rows. They are held out first, so that the encoding learns nothing of them."""
    rows = {"train": np.arange(count)}
    for name, fraction in {"test": options.test_fraction, "val": 0 if options.folds else options.val_fraction}.items():
        if fraction:
            kept, held = order.hold_out(len(rows["train"]), fraction, 0, False)
            rows.update({"train": rows["train"][kept], name: rows["train"][held]})
    if options.folds:
        labels = None if classes is None else classes.numpy()[rows["train"]]
        kept, held = folds.divide(len(rows["train"]), options.folds, options.fold or 0, labels)
        rows.update(train=rows["train"][kept], val=rows["train"][held])
    return rows


def _inherited_target(name: str, classify: bool | None, inherited: Inherited | None) -> target.Target | None:
    """Return what the run's target holds, unless this is another task or, for `init_from`, another column."""
    if inherited is None or not inherited.description.table:
        return None
    run = inherited.description
    run_format = inherited.description.table
    if classify not in (None, bool(run.classes)) or not (inherited.is_binding or run_format["target"] == name):
        return None
    return target.Target(run.classes, run_format["target_unit"])


def _target(
    table: Table, name: str, classify: bool | None, inherited: Inherited | None, troubles: Troubles
) -> tuple[target.Target, torch.Tensor | None]:
    """Return what the target column holds, and each row's label. An inherited run's classes keep their numbers."""
    of_run = _inherited_target(name, classify, inherited)
    if of_run and inherited and inherited.is_binding:
        return of_run, target.labels(table, name, of_run, troubles, learning=False)
    if of_run and inherited and not inherited.skips_layers:
        classify = bool(of_run.classes)
    kind = target.learn(table, name, classify, troubles)
    if inherited and kind.classes:
        kind = kind._replace(classes=inherited.classes_for(kind.classes, table.path))
    return kind, target.labels(table, name, kind, troubles, learning=True)


def _older_target(
    table: Table, name: str, classify: bool | None, inherited: Inherited | None, troubles: Troubles
) -> tuple[target.Target, torch.Tensor | None]:
    """Return what `_target` does, for a run that reads tables by the older rules."""
    of_run = _inherited_target(name, classify, inherited)
    labels, classes = older_runs.labels(table, name, bool(of_run.classes) if of_run else classify)
    if not (inherited and classes):
        return target.Target(classes), labels
    run_classes = inherited.classes_for(classes, table.path)
    numbers = target.class_numbers(dataclasses.replace(table, known_decimal="."), name, classes, run_classes, troubles)
    return target.Target(run_classes), None if numbers is None else numbers[labels]


def _source(inputs: features.Inputs, labels: torch.Tensor, device: torch.device) -> sources.SampleSource:
    """Return the source of a table's batches, whose memory follows the number of cells and not of categories."""
    if not inputs.width:
        raise InputError("All columns that are left to predict from are empty. Check the file, and data.drop.")
    if inputs.width > _MOST_INPUTS_PER_CELL * inputs.values.shape[1]:
        return features.WideRows(inputs, labels, device)
    return sources.TensorSource(inputs.dense().to(device), labels.to(device))
