"""Write the tables of docs/reference.md from the code. `make reference` runs this, and a test holds the page to it."""

import argparse
import dataclasses
import importlib
import inspect
import json
import re
import typing
from pathlib import Path

import harness
from harness.cli import COMMANDS
from harness.config import schema, yaml_files
from harness.config.groups import GROUPS
from harness.config.settings import CONF, class_of

PAGE = Path(__file__).parents[1] / "docs/reference.md"
_GENERATED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines)


def sentence(text):
    text = text.replace("<", "&lt;")
    return text[0].upper() + text[1:] if text[0].isalpha() and "." not in text.split()[0] else text


def commands():
    for name, purpose in COMMANDS.items():
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"harness.cli.{name}").add_arguments(parser)
        rows = [[f"`{spelling(action)}`", sentence(action.help % vars(action))] for action in parser._actions]
        yield f"### {name}\n\n{sentence(purpose)}.\n\n{table(['Argument', 'Meaning'], rows)}"


def spelling(action):
    value = "{" + ",".join(action.choices) + "}" if action.choices else action.metavar or action.dest.upper()
    if not action.option_strings:
        return value + (" ..." if action.nargs in ("*", "+") else "")
    return ", ".join(action.option_strings) + ("" if action.nargs == 0 else f" {value}")


def meaning(section, key):
    """Return the comment beside a setting's field, or above it."""
    owner = next(cls for cls in section.__mro__ if key in inspect.get_annotations(cls))
    above, beside = re.search(
        rf"(?:^ +# (.*)\n)?^    {key}: .*?(?:  # ([^#]*))?$", inspect.getsource(owner), re.M
    ).groups()
    text = (beside or above).splitlines()[0].rstrip(".").replace("<", "&lt;")
    kind = inspect.get_annotations(owner)[key]
    literals = [each for each in (kind, *typing.get_args(kind)) if typing.get_origin(each) is typing.Literal]
    choices = [f"`{choice}`" for literal in literals for choice in typing.get_args(literal)]
    return f"{text} ({', '.join(choices)})" if choices else text


def settings_table(section, defaults, prefix, skipped=()):
    rows = []
    for field in dataclasses.fields(section):
        if field.name not in skipped:
            default = json.dumps(defaults.get(field.name)).replace('"', "").replace("???", "required")
            key = prefix + field.name
            rows.append([f"`{key}`", f"`{default}`", class_of(key), meaning(section, field.name)])
    return table(["Setting", "Default", "Class", "Meaning"], rows)


def settings():
    defaults = yaml_files.read(CONF / "config.yaml")
    sections = {
        field.name: field.type for field in dataclasses.fields(schema.Config) if dataclasses.is_dataclass(field.type)
    }
    yield f"### General\n\n{settings_table(schema.Config, defaults, '', skipped=[*sections, *GROUPS])}"
    for name, section in sections.items():
        yield f"### {name}.*\n\n{settings_table(section, defaults[name], f'{name}.')}"
    for group, kinds in GROUPS.items():
        for kind, section in kinds.items():
            option = yaml_files.read(CONF / group / f"{kind}.yaml")
            body = (
                settings_table(section, option, f"{group}.") if dataclasses.fields(section) else "It has no settings.\n"
            )
            yield f"### {group}={kind}\n\n{body}"


def signature(name, function):
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return f"{name}{inspect.Signature([each for each in parameters if each.name != 'self'])}"


def api():
    entries = {f"harness.{name}": getattr(harness, name) for name in harness.__all__}
    members = {f"run.{name}": member for name, member in vars(harness.Run).items() if not name.startswith("_")}
    rows = []
    for name, entry in {**entries, **members}.items():
        is_plain = isinstance(entry, property) or (isinstance(entry, type) and issubclass(entry, Exception))
        summary = " ".join(inspect.getdoc(entry).partition("\n\n")[0].split())
        rows.append([f"`{name if is_plain else signature(name, entry)}`", summary])
    yield table(["Name", "What it does"], rows)


def page():
    """Return the page with each generated part as the code has it now."""
    parts = {"commands": commands, "settings": settings, "api": api}
    return _GENERATED.sub(lambda match: match[1] + "\n".join(parts[match[2]]()) + match[3], PAGE.read_text("utf-8"))


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
