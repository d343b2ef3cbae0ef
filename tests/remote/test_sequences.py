"""Seeded random sequences of training, kills, changes of machine and damage. benchmarks/sequences.py has the oracle."""

import pytest

import servers
from support import ROOT, harness

BENCHMARKS = ROOT / "benchmarks"


def play(*options):
    text = harness(BENCHMARKS / "sequences.py", *options, PYTHONPATH=str(BENCHMARKS)).text
    assert "Failed: none" in text and "resume from the mirror's checkpoint" in text


@pytest.mark.slow
def test_no_sequence_loses_anything_on_a_drive():
    play("--sequences=8")


@pytest.mark.slow
@pytest.mark.skipif(not servers.MINIO, reason="needs MinIO: make .venv-minio")
def test_no_sequence_loses_anything_in_a_bucket():
    play("--sequences=3", "--first=8", "--store=minio")
