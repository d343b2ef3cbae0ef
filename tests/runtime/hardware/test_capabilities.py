"""The simulated profiles take the branches that real devices would."""

import json
import re
from pathlib import Path

import pytest

from accelerators import having, needs_sim, write_cifar10
from support import TINY, assert_same, column, harness, refused, status, tiny

pytestmark = [pytest.mark.device, needs_sim]
COUNTING = ("sim_device.log_counts",)


def on(profile, folder, *overrides, plant=(), **options):
    return tiny(folder, "device=sim", *overrides, plant=[("sim_device.install", profile), *plant], **options)


def counts():
    return [json.loads(line) for line in Path("counts.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("profile", "precision", "optimizer", "fused"),
    [
        ("cuda", "fp16", "sgd", True),
        ("arc_b", "bf16", "adamw", True),
        ("arc_a", "fp32", "sgd", False),
        ("arc_a", "bf16", "adam", False),
        ("old_mps", "fp32", "adam", True),
        ("old_mps", "fp16", "sgd", False),
    ],
)
def test_a_run_is_fused_where_that_works_and_resumes_bit_for_bit(profile, precision, optimizer, fused):
    recipe = (f"precision={precision}", f"optimizer={optimizer}", "trainer.ema=0.9", "trainer.epochs=2")
    on(profile, "straight", *recipe, plant=[COUNTING])
    before, after = counts()[-2:]
    assert (after.get(f"_fused_{optimizer}_", 0) - before.get(f"_fused_{optimizer}_", 0)) == fused
    assert (f"_fused_{optimizer}_" in after) == (profile != "arc_a")  # without fp64, it is not even tried
    assert ("queued copies" in after) == (profile != "old_mps")
    on(profile, "run", *recipe, FAULTS="kill@9")
    assert_same("run", "straight")
    assert max(column("run")) < 10


@pytest.mark.parametrize(
    ("profile", "chosen"), [("cuda", "bf16"), ("turing", "fp16"), ("arc_a", "bf16"), ("old_mps", "fp16")]
)
def test_precision_auto_is_chosen_anew_on_each_device(profile, chosen):
    assert f"precision=auto chooses {chosen}" in on(profile, "run", "precision=auto", "trainer.stop_at=2").text
    on_cpu = "bf16" if re.search("avx512_bf16|amx_tile", Path("/proc/cpuinfo").read_text()) else "fp32"
    assert f"precision=auto chooses {on_cpu}" in harness("train", "resume=run", "device=cpu", "trainer.stop_at=4").text
    assert (f"precision {chosen} -> {on_cpu}" in status("run")["attempts"][-1]["changed"]) == (chosen != on_cpu)


@pytest.mark.parametrize(
    ("profile", "precision", "message"),
    [
        ("arc_a", "fp16", "needs fp64, which Simulated Arc A-series lacks. Use precision=bf16."),
        ("old_mps", "bf16", "has no bf16. Use precision=fp16."),
    ],
)
def test_a_precision_that_the_device_lacks_is_refused(profile, precision, message):
    assert message in refused("train", *TINY, "device=sim", f"precision={precision}", **having("sim", profile))


def test_emulated_bf16_gets_a_warning():
    assert "only emulates bf16" in on("turing", "run", "precision=bf16", "trainer.stop_at=1").text


def test_the_driver_counts_for_a_seam_on_a_gpu_and_the_threads_do_not():
    on("cuda", "run", "trainer.threads=1", FAULTS="bug@10", status=1)
    on("cuda", "run", "trainer.threads=2", FAULTS="bug@14", status=1)
    on("cuda", "run", SIM_DRIVER="2.0")
    assert [one["changed"] for one in status("run")["attempts"][1:]] == [[], ["driver 1.0 -> 2.0"]]


def test_a_model_that_is_built_on_the_device_starts_from_the_seed():
    recipe = ("model._target_=mine.built_on", "+model.device=sim", "trainer.stop_at=1")
    on("cuda", "first", *recipe)
    on("cuda", "second", *recipe, plant=[("sim_device.reseed", 123)])
    assert_same("first", "second")


PLAIN_LOOP = """
import sim_device, torch, torchvision
model = torchvision.models.resnet50().to("sim").to(memory_format=torch.channels_last)
optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9, fused=True)
pixels, labels = torch.zeros(8, 32, 32, 3, dtype=torch.uint8, device="sim"), torch.zeros(8, device="sim").long()
order = torch.arange(8).to("sim")
for step in range(3):
    chosen = order[2 * step : 2 * step + 2]
    images = pixels.index_select(0, chosen).float().sub_(127.5).div_(127.5).permute(0, 3, 1, 2)
    images = torch.nn.functional.interpolate(images, (40, 40), mode="bilinear")
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(images), labels.index_select(0, chosen)).backward()
    optimizer.step()
"""


def test_a_steady_resnet50_step_never_waits_and_has_a_plain_loops_operators():
    def last_step():
        before, after = counts()[-2:]
        return {key: after[key] - before.get(key, 0) for key in after if after[key] != before.get(key)}

    write_cifar10()
    Path("plain.py").write_text(PLAIN_LOOP)
    plant = [("sim_device.install",), COUNTING]
    harness("plain.py", plant=plant)
    plain = last_step()
    recipe = (
        "experiment=resnet50_cifar10_224",
        "data.size=40",
        "data.batch_size=2",
        "trainer.stop_at=4",
        "checkpoint.overlap=0",
    )
    never = ("faults.set_constant", "harness.metrics.log.FETCH_SECONDS", 1e9)  # losses are read by the clock
    harness("train", *recipe, "device=sim", plant=[*plant, never])
    assert "waits" not in last_step() and last_step() == plain


def test_evaluation_waits_no_more_often_for_more_batches():
    waits = []
    for count in (8, 80):
        Path("counts.jsonl").unlink(missing_ok=True)
        recipe = ("data=cifar10", "model=mlp", "data.batch_size=4", "data.val_fraction=0.5", "eval.every_steps=1")
        write_cifar10(count, root := f"data{count}")
        plant = [("sim_device.install",), COUNTING]
        harness(
            "train",
            *recipe,
            f"data.root={root}",
            "device=sim",
            "trainer.stop_at=2",
            "checkpoint.keep_best=0",
            plant=plant,
        )
        waits.append(counts()[1]["waits"] - counts()[0]["waits"])
    assert waits[0] == waits[1]
