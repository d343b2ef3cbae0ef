import torch

from harness import Run

from support import harness, refused


def test_against_gives_the_first_step_where_two_runs_part_and_the_settings(straight):
    first, second = (straight("scheduler=multistep", f"scheduler.milestones=[{epoch}]") for epoch in (1, 2))
    found = harness("check", first, "--against", second, "--json", status=1).json["against"]
    assert (found["row_step"], found["key"], found["settings"]) == (8, "train/lr", {"scheduler.milestones": [[1], [2]]})
    assert (
        "identical in 21 shared steps, and the whole state at step 21"
        in harness("check", first, "--against", first).text
    )


def test_equal_first_weights_alone_are_no_pass():
    for folder, steps in (("short", 2), ("long", 3)):
        with Run(folder, progress=False) as run:
            run.track(model=torch.nn.Linear(2, 2))
            run.begin()
            for _ in range(steps):
                run.end_step(**{f"{folder}_loss": 1.0})
    assert "nothing could be compared" in refused("check", "short", "--against", "long")
