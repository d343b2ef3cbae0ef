"""Each key and value of each record is damaged in turn, and the commands that read a run are run on it."""

import copy
import json
import random
from pathlib import Path

import pytest
import xxhash
import yaml

from harness.checkpoint import manifest
from harness.evidence import check
from harness.record import code_record, history, recipe, status
from harness.record.folder import RunFolder
from harness.runtime.errors import InputError

from support import assert_same, checkpoints, harness, tiny

WRONG = ["text", "2026-01-01T00:00:00", None, True, -1, 0.5, 10**400, [], [[1]], {}, {"a": None}]


def paths_in(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield (*path, key)
        yield from paths_in(child, (*path, key))


def mutations(record, skip=()):
    """Yield copies of the record: for each key, one with it misspelt and two with a wrong value."""
    chance = random.Random(0)
    for path in paths_in(record):
        if path[0] in skip and len(path) > 1:
            continue
        for wrong in (KeyError, *chance.sample(WRONG, 2)):
            parent = mutated = copy.deepcopy(record)
            for key in path[:-1]:
                parent = parent[key]
            if wrong is not KeyError:
                parent[path[-1]] = wrong
            elif isinstance(parent, dict):
                parent[f"{path[-1]}x"] = parent.pop(path[-1])
            yield f"{path} as {wrong!r:.30}", mutated


@pytest.fixture
def run():
    tiny("runs/a", "trainer.stop_at=9", "checkpoint.keep_last=1", "checkpoint.keep_best=0", FAULTS="kill@6")
    return RunFolder(Path("runs/a"))


def read_all(run, what):
    """Run the readers, and return the problems that `check` names."""
    try:
        state = status.of(run)
        json.dumps(state), status.rank(state), run.identity()
        for attempt in run.history():
            history.summary(attempt)
        code_record.is_whole(run)
        recipe.check(run, recipe.settings_of(run))
        return check.check(run).problems
    except InputError as problem:
        return [str(problem)]
    except Exception as error:
        raise AssertionError(what) from error


def reseal(path, fields):
    content = json.dumps({**fields, "checksum": "0" * 32}).encode()
    path.write_bytes(content.replace(b"0" * 32, xxhash.xxh3_128_hexdigest(content).encode(), 1))


def test_no_damage_to_an_event_or_a_row_gives_a_traceback_and_check_names_it(run):
    assert not read_all(run, "nothing")
    for path in (run.attempts, run.metrics):
        intact = path.read_text()
        lines = intact.splitlines()
        last_of_kind = {json.loads(line).get("event", len(line) > 200): index for index, line in enumerate(lines)}
        for index in last_of_kind.values():
            for what, mutated in mutations(json.loads(lines[index])):
                path.write_text("\n".join([*lines[:index], json.dumps(mutated), *lines[index + 1 :], ""]))
                problems = read_all(run, f"{path.name}: {what}")
                assert json.dumps(mutated) == lines[index] or path.name in str(problems), what
        path.write_text(intact)


def test_no_damage_to_the_config_a_manifest_or_an_index_gives_a_traceback(run):
    intact = run.config.read_text()
    for what, mutated in mutations(yaml.safe_load(intact)):
        run.config.write_text(json.dumps(mutated))
        read_all(run, f"config: {what}")
    run.config.write_text(json.dumps({**yaml.safe_load(intact), "trainer": 3}))
    assert "trainer holds a value of the wrong type" in str(read_all(run, "a section"))
    run.config.write_text(intact)

    for what, mutated in mutations(json.loads(code_record.latest(run).path.read_bytes())):
        content = json.dumps(mutated).encode()
        (path := run.code / f"{xxhash.xxh3_64_hexdigest(content)}-index.json").write_bytes(content)
        try:
            record = code_record.CodeRecord.at(path)
            list(record.faults()), record.sources(), record.packages()
        except InputError as problem:
            assert "missing or damaged" in str(problem), what

    path = checkpoints(run.path)[-1] / manifest.NAME
    fields = json.loads(path.read_bytes())
    for what, mutated in mutations(fields, skip=("state", "tensors")):
        reseal(path, mutated)
        read_all(run, f"manifest: {what}")
    reseal(path, {**fields, "notes": {**fields["notes"], "best": {"value": "high"}}})
    assert "notes.best" in str(read_all(run, "best"))


def test_one_bad_run_breaks_no_command_for_its_folder_and_resumes(run):
    tiny("runs/b")
    entries = [json.loads(line) for line in run.attempts.read_text().splitlines()]
    for entry in entries:
        entry.pop("checksum")  # as the first release wrote them
        if entry["event"] == "start":
            entry.update(numerics=[1], total_steps="many", changed=3, script=5, code=7)
        elif entry["event"] == "end":
            entry.update(best={"monitr": "val/loss", "value": "low"}, curve="x")
        else:
            entry["time"] = entry["time"][:19]
    run.attempts.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    run.config.write_text(json.dumps({**yaml.safe_load(run.config.read_text()), "run": [], "eval": 1}))
    assert "finished" in harness("status", "runs").text
    harness("report", "runs", "-o", "report.html")
    named = harness("check", run, status=1).text
    assert "attempts.jsonl has damaged" in named and "config.yaml" in named
    tiny(run.path)
    assert_same(run.path, "runs/b")
