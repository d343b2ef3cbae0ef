import re
import shlex

from support import harness, kept, status, tiny


def causes(run):
    return [attempt["ended"].partition(":")[0] for attempt in status(run)["attempts"]]


def test_memory_that_runs_out_at_once_gives_a_command_that_fits():
    full = {"FITS": "3", "FITS_UNTIL": "0"}
    text = tiny("run", "+model.norm=false", status=1, **full).text
    command = re.search(r"python -m harness (train .*)", text)[1]
    assert command.endswith("trainer.micro_batches=4") and kept("run") == [0] and len(causes("run")) == 1
    harness(*shlex.split(command), **full)
    assert kept("run")[-1] == 21


def test_a_model_that_fits_in_no_way_is_said_not_to():
    assert "Not even one sample" in tiny("run", FITS="0", FITS_UNTIL="0", status=1).text


def test_a_shortage_of_resources_is_tried_again():
    tiny("run", FAULTS="resources@8")
    assert causes("run") == ["out of resources", "finished"]


def test_a_shortage_that_recurs_is_taken_for_a_lack_of_memory():
    assert "recovery.max_micro_batches=8" in tiny("run", FAULTS="resources@8!", status=1).text
    assert set(causes("run")) == {"out of resources"} and len(causes("run")) <= 4


def test_a_build_without_the_gpus_kernels_is_not_tried_again():
    assert "python -m harness doctor" in tiny("run", FAULTS="kernel@1!", status=1).text
    assert causes("run") == ["no kernel"]
