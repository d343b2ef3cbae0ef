"""Evaluate a checkpoint on the validation and test data.

A run brings its own config, and overrides apply on top. For any other file of weights, name the
experiment that has its model and data.

--errors also writes a page that shows what the model gets wrong: the confusion matrix, each class's
precision and recall, or predicted against true values, and the worst samples.
"""

import argparse
import functools
import logging
from pathlib import Path

from harness.cli import choosing, configuring, heavy_imports, printing
from harness.config.settings import is_own_loop
from harness.launch.saved_runs import trainer_settings
from harness.record import code_record, edited_code, recipe
from harness.remote import locate
from harness.remote.mirrored import Wanted
from harness.runtime import console
from harness.runtime.errors import InputError

_PAGE_MARK = b'<meta name="generator" content="harness eval --errors">'  # the page's template begins with this


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a run, a checkpoint or a file of weights")
    configuring.add_arguments(parser)
    choosing.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--errors", action="store_true", help="write a page of what the model gets wrong")
    parser.add_argument("-o", "--output", metavar="FILE.html", help="where that page goes (default: errors.html)")
    parser.add_argument(
        "--split", choices=["val", "test", "train"], help="the split that the page shows (default: val)"
    )


def run(arguments: argparse.Namespace) -> int:
    choosing.settle_path(arguments)
    path = Path(arguments.path).expanduser()
    errors_page = _errors_page(arguments)
    owner = locate.run_around(arguments.path, Wanted(code=True))
    base = trainer_settings(owner) if owner and not is_own_loop(recipe.settings_of(owner)) else None
    config = configuring.composer(arguments, base).config(arguments.overrides)
    typed = configuring.typed_keys(arguments.overrides)
    if typed & {"resume", "fork", "fork_step", "init_from"}:
        raise InputError("eval evaluates the weights at PATH. Drop resume=, fork= and init_from=.")
    if base and config.data["val_fraction"] and typed & {"seed", "data.val_fraction"}:
        console.warn("This holds out other samples than the run did, so it has trained on some of them.")
    with heavy_imports():
        from harness.training.saved import eval_checkpoint

    with console.showing(logging.WARNING if arguments.json else logging.INFO), choosing.chosen(arguments) as checkpoint:
        code_record.use(owner if config.code == "recorded" else None)
        title = f"{owner}, step {checkpoint.manifest.step}" if owner and checkpoint else str(path)
        write_page = None
        if errors_page:
            from harness.evidence.errors import page

            write_page = functools.partial(page.write, split=arguments.split, title=title, output=errors_page)
        try:
            scores = eval_checkpoint.evaluate_checkpoint(config, checkpoint or path, write_page)
        finally:  # an edit is also the likely cause if the weights no longer fit
            if owner and checkpoint:
                remedy = None if config.code == "recorded" else "Add code=recorded for the run's own."
                edited_code.warn_if_edited(owner, checkpoint.manifest.step, remedy)
    if arguments.json:
        printing.as_json({"step": checkpoint.manifest.step if checkpoint else None, **scores})
    else:
        console.say(title)
        printing.table([["metric", "value"], *([key, f"{value:.6g}"] for key, value in scores.items())])
        if errors_page:
            console.say(f"Wrote {errors_page}.")
    return 0


def _errors_page(arguments: argparse.Namespace) -> Path | None:
    """Return the file for the page of errors, or None if no page is asked for."""
    if not arguments.errors:
        if arguments.output or arguments.split:
            raise InputError("--output and --split are for the page of errors. Add --errors, or drop them.")
        return None
    output = Path(arguments.output or "errors.html").expanduser()
    if output.suffix.lower() not in (".html", ".htm") or output.is_dir():
        raise InputError(f"Cannot write the page to {output}. Name a file that ends in .html.")
    if not arguments.output and output.exists():
        with open(output, "rb") as file:
            if _PAGE_MARK not in file.read(1024):
                raise InputError(f"{output} is there already, and eval did not write it. Name another file with -o.")
    return output
