import math

import pytest

from harness.record.comparison import RowDifference, compare_rows, is_measurement, reasons_bits_may_differ

RESULTS = "nll bpc time_loss speed_mae dice_per_class membership timestep lr grad_norm second_loss loss_s tokens"
MEASUREMENTS = "dt step_time stepTime tokens_per_sec tok/s img_s ms elapsed gpu_mem peakMiB mfu wallclock throughput"


def test_measurements_are_told_from_results_by_whole_words():
    assert [name for name in RESULTS.split() if is_measurement(f"train/{name}")] == []
    assert [name for name in MEASUREMENTS.split() if not is_measurement(f"train/{name}")] == []


@pytest.mark.parametrize("key", ["train/nll", "val/f1", "epoch/anything", "mine/own"])
def test_every_computed_value_is_compared_whatever_its_name(key):
    first = [{"step": step, "attempt": 1, "train/dt": 0.1, "work/x": 1, key: 0.5} for step in (1, 2)]
    second = [{"step": step, "attempt": 2, "train/dt": 0.2, "work/x": 2, key: step / 2} for step in (1, 2)]
    result = compare_rows(zip(first, second, strict=True))
    assert result.difference == RowDifference(2, key, 0.5, 1.0) and not result.identical
    assert (result.steps, result.compared, result.left_out) == (1, (key,), ("train/dt",))


def test_comparing_nothing_is_no_pass():
    row = {"step": 1, "epoch": 0, "train/seconds": 0.1}
    assert not compare_rows([]).identical
    assert not compare_rows([(row, row)]).identical
    assert not compare_rows([({**row, "train/a": 1}, {**row, "train/b": 1})]).identical


def test_a_live_infinity_equals_its_recorded_null_and_no_number():
    recorded = {"step": 1, "train/norm": None}
    assert compare_rows([(recorded, {"step": 1, "train/norm": math.inf})]).identical
    assert compare_rows([(recorded, {"step": 1, "train/norm": 1.0})]).difference


def test_each_reason_for_other_bits_is_given_once():
    now = {"trainer.deterministic": True, "precision": "fp32", "source of mine": "a"}
    assert reasons_bits_may_differ([now, {**now, "source of late": "b"}], now) == []
    assert reasons_bits_may_differ([{**now, "precision": "bf16"}] * 2, now) == ["precision bf16 -> fp32"]
    loose = {**now, "trainer.deterministic": False}
    assert reasons_bits_may_differ([loose], loose) == ["trainer.deterministic is false"]
    assert reasons_bits_may_differ([{}], now) == ["the numerics of an attempt are not on record"]


def test_an_edited_script_is_one_reason_though_it_has_two_names():
    before = {"trainer.deterministic": True, "source of __main__": "a", "source of __mp_main__": "a"}
    now = {**before, "source of __main__": "b", "source of __mp_main__": "b"}
    assert reasons_bits_may_differ([before], now) == ["source of __main__"]
