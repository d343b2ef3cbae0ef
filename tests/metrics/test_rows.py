from pathlib import Path

from harness.metrics import rows as metrics

from support import rows


def test_rolling_back_reads_only_the_end_of_a_long_curve():
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    Path("metrics.jsonl").write_bytes(
        b"".join(metrics.encode({"step": n, "train/loss": 1 / n}) for n in range(1, 100_001))
    )
    before = bytes_read()
    metrics.roll_back(Path("metrics.jsonl"), 99_900, Path("aside"), 2)
    assert bytes_read() - before < 100_000
    assert rows(".")[-1]["step"] == 99_900 and list(metrics.rolled_back(Path("aside"), 99_900)) == list(
        range(99_901, 100_001)
    )
