"""`search`, and the commands that read a search's folder."""

import contextlib
import dataclasses
import os
import random
import shlex
import shutil
import signal
import time
from pathlib import Path

import pytest
import safetensors.torch

import harness as package
from harness.evidence import search_tables
from harness.record.search import halving
from harness.record.search.plan import SearchFolder

from support import (
    TINY,
    Command,
    assert_equal_tensors,
    assert_same,
    column,
    contents,
    harness,
    is_gone,
    kept,
    python,
    refused,
    status,
    wait_until,
    waiting_process,
)

RATES = "optimizer.lr=tag(log,interval(1e-4,0.3))"
BASE = ("search", *TINY, "eval.monitor=loss", "log.tensorboard=false")
SEARCH = (*BASE, RATES, "search.trials=4")  # four trials to step 7, and the best of them to step 21
HOME = Path("runs/tiny")


def standings(folder=HOME):
    return halving.read(SearchFolder(Path(folder)))


def table(folder=HOME):
    return [(each.trial, each.state, each.rung, each.score) for each in standings(folder).trials]


def assert_same_search(folder, other):
    """Assert the same trials, the same pruning and the same winner, and equal bits in each trial that was sound."""
    assert table(folder) == table(other)
    assert standings(folder).winner.trial == standings(other).winner.trial
    for standing in standings(folder).trials:
        if standing.state != "diverged":
            assert_same(standing.run.path, Path(other, standing.trial.name))


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """The folder of SEARCH, which must be left as it is. What the command printed is in `said`, beside it."""
    root = tmp_path_factory.mktemp("undisturbed")
    (root / "said").write_text(harness(*SEARCH, f"run.root={root}").text)
    return root / "tiny"


@pytest.fixture
def searched(undisturbed):
    shutil.copytree(undisturbed, HOME)
    return standings()


def test_the_best_at_the_rung_goes_on_and_the_printed_command_trains_it_again(undisturbed):
    runs = sorted(undisturbed.glob("trial-*"), key=lambda run: column(run, "val/loss")[0])
    assert [kept(run)[-1] for run in runs] == [21, 7, 7, 7]
    said = (undisturbed.parent / "said").read_text()
    listed = [line.split()[:2] for line in said.splitlines() if line.startswith("trial-")]
    assert listed == [[run.name, state] for run, state in zip(runs, ["finished"] + ["pruned"] * 3, strict=True)]
    assert "Rung 2 of 2: 1 trial to the end" in said and "Trained 42 steps. Pruning saved 42 of 84 (50%)" in said
    harness(*shlex.split(said.partition("To train it again: python -m harness ")[2].splitlines()[0]), "run.dir=again")
    assert_same("again", runs[0])


@pytest.mark.parametrize(("step", "number", "jobs"), [(7, signal.SIGKILL, 2), (12, signal.SIGINT, 1)])
def test_a_search_that_is_killed_or_stopped_ends_as_an_undisturbed_one(step, number, jobs, undisturbed):
    command = Command(*SEARCH, f"search.jobs={jobs}", FAULTS=f"wait@{step}")
    waiting_process()
    assert "A search is running" in refused(*SEARCH)
    os.killpg(command.pid, number)
    Path("go").touch()
    command.ends(130 if number == signal.SIGINT else -number)
    if number == signal.SIGINT:
        assert "The search is stopped. To continue" in command.text
        assert kept(standings().waiting[0].run.path)[-1] == step
    assert "To continue: python -m harness search" in harness("status", HOME).text
    harness(*SEARCH, f"search.jobs={jobs}")
    assert_same_search(HOME, undisturbed)


def test_a_finished_search_trains_nothing_and_another_search_is_refused(searched):
    before = {run: contents(run) for run in HOME.glob("trial-*")}
    harness(*BASE, RATES)
    plan = (HOME / "search.json").read_bytes()
    assert "interval(0.0001,0.3)) -> interval(0.1,0.3)" in refused(*BASE, "optimizer.lr=interval(0.1,0.3)")
    assert "trainer.epochs 3 -> 4" in refused(*SEARCH, "trainer.epochs=4")
    assert "trainer.threads 1 -> 2" in refused(*SEARCH, "trainer.threads=2")
    assert "Give at least that many" in refused(*SEARCH, "search.trials=3")
    assert {run: contents(run) for run in before} == before and (HOME / "search.json").read_bytes() == plan
    (HOME / "search.json").unlink()
    assert "is not a trial of this search" in refused(*SEARCH, "seed=1")
    harness(*SEARCH)
    assert standings().plan.trials == searched.plan.trials


def test_more_trials_extend_a_search_and_a_pruned_trial_continues_by_hand(searched):
    last = searched.trials[-1]
    harness("train", f"resume={last.run}", "trainer.stop_at=15")
    assert table()[-1] == (last.trial, "pruned", last.rung, last.score)
    harness(*SEARCH, "search.trials=5")
    extended = standings()
    assert extended.plan.trials[:4] == searched.plan.trials
    assert [standing.state for standing in extended.trials] == ["finished"] * 2 + ["pruned"] * 3


def test_a_trial_that_diverges_ranks_last_and_one_that_fails_is_tried_again():
    search = (*BASE, "optimizer.lr=choice(1e30,0.05,0.01)")
    text = harness(*search, FAULTS="bug@3", status=1).text
    assert "diverged at step" in text and "fork_step" not in text and "failed, and was ranked last" in text
    harness(*search)
    ranked = standings().trials
    assert (ranked[-1].state, ranked[-1].trial.values) == ("diverged", {"optimizer.lr": 1e30})
    assert [standing.state for standing in ranked[:2]] == ["finished", "pruned"]
    assert "fork_step" in ranked[-1].run.log.read_text()


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ((RATES, "data.val._target_=null", "~data.val.count"), "The test split never chooses"),
        ((RATES, "eval.monitor=test/loss"), "choosing by it would spoil the test"),
        (("optimizer.lr=choice(0.1,0.2,-1)",), "with optimizer.lr=-1: optimizer.lr must be"),
        (("optimizer.lr=0.1,0.2", "search.trials=3"), "only 2 different trials"),
        ((RATES, "trainer.stop_at=3"), "Drop trainer.stop_at"),
    ],
)
def test_a_wrong_search_starts_no_run(wrong, message):
    assert message in refused(*BASE, *wrong)
    assert not list(Path().glob("runs/*/trial-*"))


def test_status_and_report_show_the_ranking(searched):
    winner = searched.winner
    assert f"The winner is {winner.run}" in harness("status", HOME).text
    by_run = {entry["dir"]: entry["search"] for entry in status("runs")}
    assert [by_run[str(standing.run)]["rank"] for standing in searched.trials] == [1, 2, 3, 4]
    assert by_run[str(winner.run)]["winner"] and by_run[str(winner.run)]["values"] == winner.trial.values
    harness("report", HOME)
    page = Path("report.html").read_text()
    assert f"best: {winner.trial.name}" in page and page.count("<td>pruned</td>") == 3
    assert ">optimizer.lr</text>" in page and "opacity: 0.35" in page


def test_the_winners_line_gives_the_step_of_a_score_that_is_not_its_last(searched):
    winner = searched.winner
    peaked = dataclasses.replace(winner.curve, evaluations={7: 0.5, 14: 0.25, 21: 0.75})
    trials = [dataclasses.replace(winner, curve=peaked), *searched.trials[1:]]
    assert search_tables.summary(dataclasses.replace(searched, trials=trials))[-1].endswith("val/loss 0.25 at step 14.")


@pytest.mark.parametrize("as_sweep", [False, True])
def test_best_takes_the_best_run_of_a_search_or_a_sweep(searched, as_sweep):
    winner = searched.winner
    if as_sweep:
        (HOME / "search.json").unlink()
    expected = package.load(winner.run.path, best=True).state_dict()
    assert_equal_tensors(package.load(HOME, best=True).state_dict(), expected)
    harness("export", HOME, "--best", "-o", "best.safetensors")
    assert_equal_tensors(safetensors.torch.load_file("best.safetensors"), expected)
    assert harness("eval", HOME, "--best", "--json").json["val/loss"] == winner.score


@pytest.mark.slow
def test_a_search_continues_from_its_mirror_on_a_machine_that_has_nothing(undisturbed):
    url = Path("store").absolute().as_uri()
    command = Command(*SEARCH, f"run.mirror={url}", FAULTS="wait@12")
    waiting_process()
    os.killpg(command.pid, signal.SIGKILL)
    command.ends(-signal.SIGKILL)
    Path("runs").rename("lost")
    assert "holds another search" in refused(*BASE, "optimizer.lr=interval(0.1,0.3)", f"run.mirror={url}")
    harness(*BASE, RATES, f"run.mirror={url}")
    assert_same_search(HOME, undisturbed)
    assert [len(standing.run.history()) for standing in standings().trials[1:]] == [1, 1, 1]
    assert harness("eval", url, "--best", "--json").json["val/loss"] == standings().winner.score


@pytest.mark.slow
def test_the_mirror_gets_the_trials_that_it_lacks_without_any_training(searched):
    url = Path("store").absolute().as_uri()
    harness(*SEARCH, f"run.mirror={url}")
    assert sorted(run["step"] for run in status(url)) == [7, 7, 7, 21]
    assert table() == [(each.trial, each.state, each.rung, each.score) for each in searched.trials]


@pytest.mark.long
@pytest.mark.parametrize("launcher", ["submitit_local", "joblib"])
def test_each_rung_goes_through_hydras_launcher(launcher, undisturbed):
    # A forked command would wait at its exit for joblib's idle workers, so this is a new interpreter.
    python("-m", "harness", *SEARCH, f"hydra/launcher={launcher}")
    assert_same_search(HOME, undisturbed)
    assert len(list(Path("runs/.sweeps").glob("*/job-*.json"))) == 5


def events_in(folder):
    count = 0
    for path in Path(folder).glob("trial-*/attempts.jsonl"):
        with contextlib.suppress(FileNotFoundError):  # a run that ends before its first attempt is removed
            count += path.read_bytes().count(b"\n")
    return count


LARGE = (
    *("search", "name=tune", "model.hidden=[16]", "model.dropout=0.1", "optimizer=sgd", "scheduler=cosine"),
    *("data.samples=512", "data.val_samples=64", "data.outputs=4", "trainer.epochs=9", "eval.every_steps=null"),
    *("optimizer.lr=tag(log,interval(1e-3,10))", "data.batch_size=choice(16,32)", "checkpoint.every_steps=20"),
    "search.trials=27",
)


def search_to_its_end(*overrides):
    command = Command(*LARGE, *overrides)
    wait_until(lambda: command.wait() is not None, seconds=1200)
    command.ends()


@pytest.mark.long
def test_27_trials_that_are_killed_20_times_end_as_undisturbed_ones_with_one_job_and_with_two():
    search_to_its_end("run.root=straight")
    for jobs in (1, 2):
        draw = random.Random(jobs)
        folder = f"jobs-{jobs}/tune"
        overrides = (f"run.root=jobs-{jobs}", f"search.jobs={jobs}")
        for _ in range(20):
            # The moment is drawn in events of the trials, so that the kills spread alike on a slow machine.
            goal = events_in(folder) + draw.randint(1, 6)
            command = Command(*LARGE, *overrides)
            wait_until(lambda: is_gone(command.pid) or events_in(folder) >= goal)  # noqa: B023
            time.sleep(draw.uniform(0, 0.2))
            draw.choice([os.kill, os.killpg])(command.pid, signal.SIGKILL)
            command.ends(-signal.SIGKILL)
        search_to_its_end(*overrides)
        assert_same_search(folder, "straight/tune")
        assert "broken" not in [attempt["seam"] for run in status(folder) for attempt in run["attempts"]]
