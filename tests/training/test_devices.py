from pathlib import Path

import pytest

from accelerators import REAL, SIM, having, needs_sim, write_cifar10
from support import (
    assert_same,
    column,
    harness,
    kept,
    manifest,
    rows,
    seams,
    status,
    tiny,
)

pytestmark = pytest.mark.device


@pytest.fixture(params=[SIM, *REAL])
def device(request):
    return request.param


def on(device, folder, *overrides, **options):
    return tiny(folder, f"device={device}", *overrides, **having(device), **options)


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw"])
def test_a_run_goes_to_a_device_and_back_with_all_its_state(device, optimizer, straight):
    recipe = (f"optimizer={optimizer}", "trainer.ema=0.9", "+model.dropout=0")
    on("cpu", "run", *recipe, FAULTS="bug@7", status=1)
    assert "Numerics changed" in on(device, "run", *recipe, "trainer.stop_at=12").text
    on("cpu", "run", *recipe)
    assert [attempt["device"] for attempt in status("run")["attempts"]] == ["cpu", f"{device}:0", "cpu"]
    assert seams("run") == ["close", "close"]
    assert column("run") == pytest.approx(column(straight(*recipe)), rel=0.02)  # the numerics changed


def test_a_run_on_a_device_resumes_there_bit_for_bit(device):
    on(device, "straight", "optimizer=adam")
    on(device, "run", "optimizer=adam", "trainer.stop_at=9")
    on(device, "run", "optimizer=adam", FAULTS="kill@18")
    assert_same("run", "straight")


@pytest.mark.parametrize("fault", ["FITS_ON", "LOST_ON"])
def test_a_device_that_is_full_or_lost_falls_back(device, fault):
    options = ("recovery.fallback_device=cpu", "recovery.max_micro_batches=2", "+model.norm=false")
    text = on(device, "run", *options, **{fault: device}, **({"FITS": "1"} if fault == "FITS_ON" else {})).text
    last = status("run")["attempts"][-1]
    assert "Going on with device=cpu" in text and f"device {device} -> cpu" in last["changed"]
    assert last["state"] == "finished" and len(rows("run")) == 21


def test_both_optimizers_of_a_gan_change_device(device):
    gan = ("train", "experiment=gan", "trainer.epochs=1", "run.dir=run", "resume=auto")
    harness(*gan, "device=cpu", "trainer.stop_at=5")
    harness(*gan, f"device={device}", "trainer.stop_at=10", **having(device))
    harness(*gan, "device=cpu")
    assert seams("run") == ["close"] * 2 and kept("run")[-1] == 16


def test_images_are_augmented_on_the_device_as_on_the_cpu(device):
    write_cifar10()
    recipe = ("train", "experiment=mlp_cifar10", "data.size=16", "data.val_fraction=0.2", "trainer.epochs=2")
    harness(*recipe, "device=cpu", "run.dir=cpu")
    harness(*recipe, f"device={device}", "run.dir=other", **having(device))
    assert column("other") == pytest.approx(column("cpu"), rel=1e-3)


def test_precision_may_change_and_the_scaler_comes_and_goes():
    scaled = []
    for step, precision in {4: "fp32", 8: "fp16", 12: "bf16", 16: "fp16", 20: "fp32"}.items():
        tiny("run", f"precision={precision}", f"trainer.stop_at={step}")
        scaled.append("scaler" in manifest("run")["state"])
    assert scaled == [False, True, False, True, False] and seams("run") == ["close"] * 4


@needs_sim
def test_the_naive_load_order_does_fail_on_the_simulated_device():
    Path("naive.py").write_text("""
import torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
model(torch.ones(2)).sum().backward()
optimizer.step(), optimizer.zero_grad()
optimizer.load_state_dict(optimizer.state_dict())
model.to("sim")
model(torch.ones(2, device="sim")).sum().backward()
print("so far so good")
optimizer.step()
""")
    text = harness("naive.py", **having("sim"), status=1).text
    assert "so far so good" in text and "found at least two devices, sim:0 and cpu" in text


def test_tracked_tensors_come_back_where_they_were(device):
    Path("loop.py").write_text(f"""
import torch, harness
with harness.Run("run") as run:
    run.track(model=torch.nn.Linear(2, 2).to({device!r}), notes=(notes := {{"near": None, "far": []}}))
    print("found", [one.device.type for one in [notes["near"], *notes["far"]] if one is not None])
    for _ in run.epochs(1):
        for _ in run.batches([0], 1):
            notes.update(near=torch.ones(2), far=[torch.ones(2, device={device!r})])
""")
    texts = [harness("loop.py", **having(device)).text for _ in range(2)]
    assert f"found ['cpu', '{device}']" in texts[1]
