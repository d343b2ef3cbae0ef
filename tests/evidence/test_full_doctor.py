import os
import re
import signal
from pathlib import Path

import pytest

from accelerators import REAL, having, needs_sim
from support import Command, harness, installed, is_gone, refused, waiting_process

FULL = ("doctor", "--test", "--full")
MODULE = "harness.evidence.doctor.full_test"


def verdicts(report):
    return {f"{check['name']}, {check['precision']}": check["result"] for check in report["checks"]}


def some(pattern, device="cpu", plant=(), profile="cuda", status=0):
    plant = [*having(device, profile).get("plant", ()), ("doctor_checks.only", pattern), *plant]
    return harness(*FULL, "--json", "--device", device, plant=plant, status=status).json


def test_an_error_a_crash_or_a_hang_fails_one_check_and_the_others_go_on():
    plant = [("doctor_checks.made_up", "bug", "segfault", "hang", "fine")]
    plant += [("faults.set_constant", f"{MODULE}.CHECK_SECONDS", 3)]
    command = harness(*FULL, plant=plant, status=1)
    table = [line for line in command.stdout.splitlines() if line.startswith("|")]
    assert table == [
        "| Check | Precision | Result | Detail |",
        "| --- | --- | --- | --- |",
        "| bug | fp32 | failed | ZeroDivisionError: a bug of my own |",
        "| segfault | fp32 | failed | its process died (SIGSEGV) |",
        "| hang | fp32 | failed | it was ended after 3 s |",
        r"| fine | fp32 | passed | a \| in two lines |",
    ]
    assert re.search(r"\(`cpu`\), on \d{4}-.* torch 2\.", command.stdout) and "3 failed, 1 passed" in command.stdout
    assert "chatter" not in command.stdout and "Traceback" in command.text


def test_checks_that_the_time_does_not_reach_are_named_and_fail_the_test():
    plant = [("doctor_checks.made_up", "fine"), ("faults.set_constant", f"{MODULE}.SECONDS", 0)]
    report = harness(*FULL, "--json", plant=plant, status=1).json
    assert verdicts(report) == {"fine, fp32": "not run"} and not report["passed"]


def test_each_result_is_printed_as_it_comes_and_ctrl_c_leaves_nothing_behind(tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    plant = [("doctor_checks.made_up", "fine", "wait"), ("faults.set_constant", "tempfile.tempdir", str(temporary))]
    command = Command(*FULL, plant=plant)
    check = waiting_process()
    assert re.search(r"passed +fine, fp32", command.stdout) and list(temporary.iterdir())
    os.killpg(command.pid, signal.SIGINT)
    command.ends(128 + signal.SIGINT)
    assert is_gone(check) and not list(temporary.iterdir())


def test_checks_that_make_no_sense_on_the_device_do_not_count_as_passed():
    report = some("assert|CPU and back", status=1)
    assert list(verdicts(report).values()) == ["not applicable"] * 2 and not report["passed"]


def test_the_full_test_needs_the_test_and_a_device():
    assert "Add --test" in refused("doctor", "--full")
    assert "device=xpu is not available" in refused(*FULL, "--device", "xpu")


@pytest.mark.device
@needs_sim
def test_a_simulated_gpu_gets_over_its_faults():
    memory, assertion = some("memory|assert", "sim")["checks"]
    assert memory["result"] == assertion["result"] == "passed"
    assert "device-side assert triggered" in assertion["detail"] and "seam exact" in assertion["detail"]


def test_an_out_of_memory_that_is_not_recognised_fails():
    without_signs = ("faults.set_constant", "harness.runtime.hardware.faults._SIGNS", {})
    (check,) = some("memory", plant=[without_signs], status=1)["checks"]
    assert check["result"] == "failed" and "can't allocate memory" in check["detail"]


@pytest.mark.slow
def test_a_machine_that_does_not_repeat_its_bits_fails_on_a_rank_and_with_workers():
    checks = some("DDP|workers", plant=[("faults.unseeded_steps",)], status=1)["checks"]
    assert [(check["result"], "the state differs" in check["detail"]) for check in checks] == [("failed", True)] * 2


NOT_ON_A_SIMULATED_DEVICE = "DDP|FSDP|compiled|CUDA graph"


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(
    ("device", "profile", "not_applicable"),
    [
        ("cpu", "", "CPU and back|assert|CUDA graph"),
        pytest.param("sim", "cuda", NOT_ON_A_SIMULATED_DEVICE, marks=needs_sim),
        pytest.param("sim", "arc_a", f"{NOT_ON_A_SIMULATED_DEVICE}|assert|fp16", marks=needs_sim),
        pytest.param("sim", "old_mps", f"{NOT_ON_A_SIMULATED_DEVICE}|assert|bf16", marks=needs_sim),
        *(pytest.param(*real.values, "", None, marks=[*real.marks, pytest.mark.device]) for real in REAL),
    ],
)
def test_the_whole_passes_and_leaves_nothing_behind(device, profile, not_applicable):
    options = having(device)
    if device == "sim":  # the script's interpreters need the device too
        options = having(device, profile) | {"SIM_PROFILE": profile}
        options["PYTHONPATH"] = installed("sim_backend", "1", "[torch.backends]\nsim = sim_device:install\n")
    command = Command(*FULL, "--json", "--device", device, **options)
    command.wait()  # one wait is for half of the eight minutes
    report = command.ends().json
    assert report["passed"] and report["seconds"] < 480
    assert sum(bool(check["figures"]) for check in report["checks"]) == (7 if device == "cuda" else 6)
    if not_applicable:
        for name, verdict in verdicts(report).items():
            assert (verdict == "not applicable") == bool(re.search(not_applicable, name)), name
    assert {path.name for path in Path().iterdir()} <= {"site"}
    assert not Path(os.environ["XDG_CACHE_HOME"], "harness").exists()
