"""Models that CUDA refuses under deterministic algorithms either train and resume, or have their layer named."""

import json
import re
from pathlib import Path

import pytest

from accelerators import REAL, SIM, having, needs_sim
from support import TINY, assert_same, column, harness, refused, seams, tiny

pytestmark = pytest.mark.device
CUDAS = [SIM, REAL[0]]
SHORT = ("data.train.count=8", "data.val.count=2", "data.batch_size=2", "trainer.epochs=1", "checkpoint.every_steps=2")
SEGMENTATION = (
    *("model._target_=refused_layers.Segmenter", "task=custom", "task._target_=refused_layers.Segment"),
    *("data.train._target_=refused_layers.Masks", "data.val._target_=refused_layers.Masks"),
)
WITHOUT_FORMS = ("faults.set_constant", "harness.runtime.hardware.refusals.intercept", dict)


def on(device, folder, *overrides, plant=(), profile="cuda", **options):
    options |= having(device, profile)
    options["plant"] = [*options.get("plant", ()), *plant]
    return tiny(folder, f"device={device}", *SHORT, *overrides, **options)


def around(layer):
    return "model._target_=refused_layers.around", f"+model.layer={layer}"


@needs_sim
@pytest.mark.parametrize(
    "recipe",
    [
        pytest.param(SEGMENTATION, id="segmentation"),
        pytest.param(
            (*SEGMENTATION, "precision=bf16", "trainer.micro_batches=2"), id="in parts", marks=pytest.mark.long
        ),
        pytest.param(("model._target_=refused_layers.torchvisions", "+model.name=alexnet"), id="AlexNet"),
        pytest.param(
            ("model._target_=refused_layers.torchvisions", "+model.name=vgg11"), id="VGG", marks=pytest.mark.long
        ),
    ],
)
def test_an_ordinary_model_trains_as_with_the_refused_kernels_and_resumes_bit_for_bit(recipe):
    assert "has no deterministic form" in on("sim", "bare", *recipe, plant=[WITHOUT_FORMS], status=2).text
    on("sim", "straight", *recipe)
    on("sim", "run", *recipe, plant=[("faults.kill_once_at", 3)])
    assert_same("run", "straight")
    assert seams("run") in (["exact"], ["restored"])  # by whether the kill left a row to repeat
    on("sim", "kernels", *recipe, "trainer.deterministic=false")
    rounding = 1e-2 if "precision=bf16" in recipe else 1e-5
    for key in ("train/loss", "val/loss"):
        assert column("straight", key) == pytest.approx(column("kernels", key), rel=rounding)


@pytest.mark.parametrize("device", REAL[:2])
def test_a_segmentation_model_resumes_bit_for_bit_on_a_real_gpu(device):
    on(device, "straight", *SEGMENTATION)
    on(device, "run", *SEGMENTATION, "trainer.stop_at=3")
    on(device, "run", *SEGMENTATION)
    assert_same("run", "straight")


@needs_sim
def test_a_device_that_refuses_nothing_keeps_its_own_kernels():
    on("sim", "run", *SEGMENTATION, profile="arc_b", plant=[("sim_device.log_counts",)])
    on("sim", "bare", *SEGMENTATION, profile="arc_b", plant=[WITHOUT_FORMS])
    assert_same("run", "bare")
    assert "_adaptive_avg_pool2d_backward" in Path("counts.jsonl").read_text()


@needs_sim
def test_the_forms_make_the_host_wait_only_in_the_first_step():
    never = ("faults.set_constant", "harness.metrics.log.FETCH_SECONDS", 1e9)
    waits = {}
    for deterministic in ("true", "false"):
        recipe = (*SEGMENTATION, f"trainer.deterministic={deterministic}")
        on("sim", f"run-{deterministic}", *recipe, plant=[("sim_device.log_counts",), never])
        first, second = map(json.loads, Path("counts.jsonl").read_text().splitlines()[-4:-2])
        waits[deterministic] = second["waits"] - first["waits"]
    assert waits["true"] == waits["false"]


def test_a_run_on_the_cpu_intercepts_nothing():
    tiny("run", *SHORT, *SEGMENTATION, plant=[("faults.set_constant", WITHOUT_FORMS[1], None)])
    assert len(column("run")) == 4


@pytest.mark.parametrize("device", CUDAS)
@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        (
            around("Warp"),
            r"grid_sampler_2d_backward_cuda, .* the layer model\.1\.1 \(Warp\) at .*refused_layers.py:\d+",
        ),
        (
            around("Unpool"),
            r"max_unpooling2d_forward_out, .* the layer model\.1\.1\.up \(MaxUnpool2d\).*\nReplace that operation\. ",
        ),
        (around("Median"), r"median CUDA with indices output, .* the layer model\.1\.1 \(Median\)"),
        ((*around("Median"), "trainer.channels_last=false"), r"the layer model\.1\.1 \(Median\)"),
        (around("Bags"), r"needed by the layer model\.1\.1\.maxima \(EmbeddingBag\)\."),
        (("task=custom", "task._target_=refused_layers.Transcribe"), r"ctc_loss_backward_gpu, .* the task at .*py:\d+"),
    ],
)
def test_a_layer_without_a_form_is_named(device, recipe, expected):
    text = refused("train", *TINY, f"device={device}", *SHORT, *recipe, **having(device))
    assert re.search(expected, text) and "trainer.deterministic=false" in text, text


@pytest.mark.parametrize("device", CUDAS)
@pytest.mark.parametrize("remedy", ["+model.on_cpu=true", "trainer.deterministic=false"])
def test_each_remedy_for_a_refused_layer_works(device, remedy):
    on(device, "run", *around("Warp"), remedy)
    assert len(column("run")) == 4


SCRIPT = """
import sys, torch, harness, refused_layers as layers
with harness.Run("run") as run:
    model = (layers.Segmenter() if sys.argv[1] == "segment" else layers.around("Warp")).to("sim")
    task = layers.Segment().to("sim")
    run.track(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters(), 0.1)))
    for _ in run.epochs(1):
        for images, masks in run.batches(layers.Masks(4), 2):
            outputs = model(images.to("sim"))
            loss = task.criterion(outputs, masks.to("sim")) if sys.argv[1] == "segment" else outputs.sum()
            loss.backward()
            optimizer.step(), optimizer.zero_grad()
            run.log(loss=loss)
"""


@needs_sim
def test_a_script_gets_the_forms():
    Path("script.py").write_text(SCRIPT)
    harness("script.py", "segment", **having("sim"))
    assert len(column("run")) == 2


@needs_sim
def test_a_script_has_its_layer_named():
    Path("script.py").write_text(SCRIPT)
    last_lines = harness("script.py", "warp", **having("sim"), status=1).text.rpartition("RuntimeError")[2]
    assert "the layer 1.1 (Warp)" in last_lines and "equal bits: deterministic=False" in last_lines


@pytest.mark.slow
@pytest.mark.long
def test_compiled_code_gets_the_forms_and_has_its_layer_named():
    plant = [("cuda_refusals.on_the_cpu",), ("forking.configure_inductor", {"compile_threads": 1})]
    recipe = (*SHORT, "trainer.compile=true", "data.val._target_=null", "~data.val.count")
    options = {"TORCHINDUCTOR_CACHE_DIR": str(Path("inductor").absolute())}
    tiny("straight", *SEGMENTATION, *recipe, plant=plant, **options)
    assert any("_adaptive_avg_pool2d_backward.default(" in path.read_text() for path in Path("inductor").rglob("*.py"))
    tiny("run", *SEGMENTATION, *recipe, plant=[*plant, ("faults.kill_once_at", 3)], **options)
    assert_same("run", "straight")
    median = (*around("Median"), "+model.in_training=true", "trainer.channels_last=false")
    assert "the layer model.1.1 (Median)" in tiny("named", *median, *recipe, plant=plant, status=2, **options).text


ATTACHED = """
import sys, torch, harness, lightning, refused_layers as layers
class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = layers.around("Unpool")
    def training_step(self, batch):
        return self.net(batch[0]).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
trainer = lightning.Trainer(max_steps=2, logger=False, enable_checkpointing=False)
harness.attach(trainer, "run")
trainer.fit(Lit(), torch.utils.data.DataLoader(layers.Masks(4), 2))
"""


@pytest.mark.slow
@pytest.mark.long
def test_an_attached_trainer_has_its_layer_named():
    pytest.importorskip("lightning")
    Path("script.py").write_text(ATTACHED)
    assert "the layer net.1.1.up (MaxUnpool2d)" in harness("script.py", status=1).text


@needs_sim
@pytest.mark.long
def test_a_layer_that_a_compiled_backward_pass_needs_is_named():
    options = {"plant": [("refused_layers.compile_without_inductor",)], "status": 2}
    assert "the layer model.1.1 (Warp)" in on("sim", "run", *around("Warp"), "trainer.compile=true", **options).text
