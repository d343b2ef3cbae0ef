"""`fork=`, `init_from=` and `export`, with the files that people have."""

import os
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
import yaml
from torch.distributed.checkpoint.state_dict import get_state_dict

import mine
from support import (
    TINY,
    assert_equal_tensors,
    checkpoints,
    column,
    harness,
    kept,
    manifest,
    only_run,
    refused,
    rows,
    status,
    tensors,
    tiny,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def weights_of(run, entry="model"):
    return {name.partition("/")[2]: one for name, one in tensors(run).items() if name.startswith(f"{entry}/")}


def saved_optimizer(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())["optimizer"]


def update(model, optimizer):
    data = mine.Fixed(8)
    optimizer.zero_grad()
    F.cross_entropy(model(data.images), data.labels).backward()
    optimizer.step()


@pytest.fixture
def theirs():
    model = mine.Net()
    update(model, optimizer := torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.8))
    return model, optimizer


def prefixed(prefix, model):
    return {prefix + key: value for key, value in model.state_dict().items()}


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def lightning(model, optimizer):
    content = {"epoch": 0, "global_step": 4, "pytorch-lightning_version": "2.6", "hyper_parameters": Trap()}
    return {**content, "state_dict": prefixed("net.", model), "optimizer_states": [optimizer.state_dict()]}


LAYOUTS = {
    "tutorial": (
        0,
        lambda m, o: {
            "model_state_dict": m.state_dict(),
            "optimizer_state_dict": o.state_dict(),
            "epoch": 1,
            "loss": torch.ones(()),
        },
    ),
    "imagenet example": (
        0,
        lambda m, o: {"state_dict": prefixed("module.", m), "optimizer": o.state_dict(), "arch": "net"},
    ),
    "nanogpt": (9, lambda m, o: {"model": prefixed("_orig_mod.", m), "optimizer": o.state_dict(), "iter_num": 9}),
    "short": (3, lambda m, o: {"net": prefixed("module._orig_mod.", m), "optim": o.state_dict(), "step": 3}),
    "lightning": (4, lightning),
}


def assert_forked(theirs, step, path="theirs.pt"):
    model, optimizer = theirs
    text = tiny("run", f"fork={path}", "scheduler=constant", f"trainer.stop_at={step}").text
    assert "restored model, optimizer" in text and ("lacks them: a step count" in text) == (step == 0)
    assert_equal_tensors(weights_of("run"), model.state_dict())
    for name, parameter in model.named_parameters():
        momentum = tensors("run")[f"optimizer/state/model.{name}/momentum_buffer"]
        assert torch.equal(momentum, optimizer.state[parameter]["momentum_buffer"])
    tiny("run", f"fork={path}", "scheduler=constant")
    assert (saved_optimizer("run")["lr"], saved_optimizer("run")["momentum"]) == (0.1, 0.8)
    assert column("run", "train/lr") == [0.1] * (21 - step) and rows("run")[0]["step"] == step + 1
    assert not Path("sprung").exists()


@pytest.mark.parametrize(("step", "layout"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_fork_takes_weights_momentum_step_and_rate_from_the_file(step, layout, theirs):
    torch.save(layout(*theirs), "theirs.pt")
    assert_forked(theirs, step)


def test_a_fork_from_a_dcp_folder(theirs):
    model, optimizer = get_state_dict(*theirs)
    dcp.save({"app": {"model": model, "optim": optimizer, "step": 6}}, checkpoint_id="dcp")
    assert_forked(theirs, 6, "dcp")


def test_a_fork_from_a_file_in_torchs_old_format(theirs):
    torch.save(LAYOUTS["short"][1](*theirs), "theirs.pt", _use_new_zipfile_serialization=False)
    assert_forked(theirs, 3)


@pytest.mark.parametrize("device", ["cuda:1", "xpu:0"])
def test_tensors_that_were_saved_on_an_absent_device_load(device, theirs, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: device)
    torch.save(LAYOUTS["short"][1](*theirs), "theirs.pt")
    assert device.encode() in zipfile.ZipFile("theirs.pt").read("theirs/data.pkl")
    assert_forked(theirs, 3)


def test_a_fork_from_a_checkpoint_that_lightning_itself_wrote():
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = mine.Net()

        def training_step(self, batch):
            return F.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.8)

    trainer = lightning.Trainer(max_steps=3, accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.fit(module := Module(), torch.utils.data.DataLoader(mine.Samples(54), 8))
    trainer.save_checkpoint("theirs.ckpt")
    assert_forked((module.model, trainer.optimizers[0]), 3, "theirs.ckpt")


def saved_by_accelerate(model, **options):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.8)
    update(*accelerator.prepare(model, optimizer))
    accelerator.save_state("state", **options)
    return model, optimizer


@pytest.mark.parametrize("safetensors", [True, False])
def test_a_fork_from_a_folder_that_accelerate_itself_wrote(safetensors):
    assert_forked(saved_by_accelerate(mine.Net(), safe_serialization=safetensors), 0, "state")
    assert "matched by position: counts and shapes agree" in Path("run/train.log").read_text()


def test_layers_of_one_shape_are_not_matched_in_the_sorted_order_of_safetensors():
    model, optimizer = saved_by_accelerate(mine.Square())
    text = tiny("run", "fork=state", "model._target_=mine.Square", "trainer.stop_at=0").text
    for name, parameter in model.named_parameters():
        momentum = tensors("run")[f"optimizer/state/model.{name}/momentum_buffer"]
        assert torch.equal(momentum, optimizer.state[parameter]["momentum_buffer"]), name
    assert "Only their position tells these apart" in text and "model.up.weight, model.down.weight" in text


def test_a_file_that_keeps_its_layers_order_is_matched_in_that_order():
    model = mine.Square(order=("down", "up"))
    update(model, optimizer := torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.8))
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "theirs.pt")
    tiny("run", "fork=theirs.pt", "model._target_=mine.Square", "trainer.stop_at=0")
    momentum = tensors("run")["optimizer/state/model.up.weight/momentum_buffer"]
    assert torch.equal(momentum, optimizer.state[model.up.weight]["momentum_buffer"])


@pytest.mark.parametrize(
    ("choose", "cause"),
    [
        (lambda all: all[::-1], "position 0 has the shape [4], and this run's parameter there, model.body.0.weight"),
        (lambda all: all[:3], "it is for 3 parameters, and this run trains 8"),
        (lambda all: [{"params": all[:1]}, {"params": all[1:]}], "groups hold [1, 7] parameters, and this run's [8]"),
    ],
)
def test_an_optimizer_that_does_not_fit_is_refused_with_what_differs(choose, cause):
    model = mine.Net()
    update(model, optimizer := torch.optim.SGD(choose(list(model.parameters())), lr=0.1, momentum=0.8))
    Path("state").mkdir()
    safetensors.torch.save_file(model.state_dict(), "state/model.safetensors")
    torch.save(optimizer.state_dict(), "state/optimizer.bin")
    assert cause in refused("train", *TINY, "fork=state")
    tiny("run", "init_from=state", "trainer.stop_at=0")


def test_the_command_line_wins_over_the_file_and_the_file_over_the_config(theirs):
    model = theirs[0]
    update(model, optimizer := torch.optim.AdamW(model.parameters(), lr=0.003, betas=(0.8, 0.9)))
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "theirs.pt")
    tiny("run", "fork=theirs.pt", "scheduler=constant", "optimizer.lr=0.002")
    assert [saved_optimizer("run")[key] for key in ("_kind_", "lr", "betas")] == ["adamw", 0.002, [0.8, 0.9]]
    assert set(column("run", "train/lr")) == {0.002}
    assert tensors("run")["optimizer/state/model.head.bias/step"] == 22


def test_a_schedule_starts_from_the_files_first_rate_and_does_not_decay_twice(theirs):
    model, optimizer = theirs
    optimizer.param_groups[0].update(initial_lr=0.1, lr=0.01)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 9}, "theirs.pt")
    tiny("run", "fork=theirs.pt", "scheduler=multistep", "scheduler.milestones=[1]")
    assert column("run", "train/lr")[0] == pytest.approx(0.01)


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_bare_weights_start_a_run_and_a_fork_says_what_they_lack(save, theirs):
    save(theirs[0].state_dict(), "weights")
    tiny("run", "init_from=weights", "trainer.stop_at=0")
    assert_equal_tensors(weights_of("run"), theirs[0].state_dict())
    assert "lacks them: a step count, optimizer" in tiny("fork", "fork=weights").text


def test_init_from_can_skip_a_head_and_lists_any_other_mismatch(straight):
    bigger = ("train", *TINY, f"init_from={straight()}", "+model.classes=7", "trainer.stop_at=0")
    assert "head.weight: [4, 80] there, [7, 80] here" in refused(*bigger)
    assert "which is no layer" in refused(*bigger, "init_skip=[haed]")
    harness(*bigger, "init_skip=[head]")
    assert torch.equal(weights_of(only_run())["body.0.weight"], weights_of(straight())["body.0.weight"])
    assert kept(only_run()) == [0] and not tensors(only_run())["optimizer/state/model.head.bias/momentum_buffer"].any()


def test_files_that_are_programs_or_damaged_are_refused(theirs):
    torch.save(theirs[0], "whole.pt")
    torch.save(Trap(), "trap.pt")
    torch.save(theirs[0].state_dict(), "flipped.pt")
    content = Path("flipped.pt").read_bytes()
    Path("flipped.pt").write_bytes(content.replace(theirs[0].head.bias.detach().numpy().tobytes(), bytes(16)))
    Path("cut.pt").write_bytes(content[:999])
    Path("notes.txt").write_text("hello")
    causes = {"whole.pt": "pickled mine.Net", "trap.pt": "pickled posix.mkdir", "flipped.pt": "checksum"}
    for name, cause in {**causes, "cut.pt": "Cannot read", "notes.txt": "Cannot read"}.items():
        assert cause in refused("train", *TINY, f"init_from={name}")
    assert not Path("sprung").exists() and not Path("runs").exists()


@pytest.mark.parametrize(
    "recipe",
    [
        ("trainer.ema=0.9",),
        ("optimizer=adam", "scheduler=onecycle"),
        ("scheduler=plateau", "scheduler.patience=0", "scheduler.threshold=0.9", "scheduler.every_steps=4"),
    ],
    ids=str,
)
def test_a_fork_that_changes_nothing_goes_on_as_its_parent_would(recipe, straight):
    tiny("parent", *recipe, "trainer.stop_at=9")
    harness("train", "fork=parent", "trainer.stop_at=15")
    harness("train", "fork=parent", "resume=true")
    assert column(only_run()) == column(straight(*recipe))[9:]
    assert_equal_tensors(tensors(only_run()), tensors(straight(*recipe)))
    assert kept("parent")[-1] == 9
    harness("check", only_run())


def test_a_forks_new_rate_schedule_and_batch_size_apply_from_its_step(straight):
    source = checkpoints(straight("checkpoint.keep_every=10"))[1]
    changes = ("optimizer.lr=0.2", "scheduler=multistep", "scheduler.milestones=[1,2]", "data.batch_size=16")
    harness("train", f"fork={source}", *changes)
    assert manifest(only_run())["origin"] == {"step": 10, "epoch": 1, "offset": 24}
    assert column(only_run(), "train/lr") == pytest.approx([0.02] * 2 + [0.002] * 4)


def test_a_plain_script_goes_on_from_an_exported_pt_and_a_fork_takes_it_back(straight):
    run = straight("optimizer=adam")
    harness("export", run, "-o", "out.pt")
    content, model = torch.load("out.pt"), mine.Net()
    model.load_state_dict(content["model_state_dict"])
    (optimizer := torch.optim.Adam(model.parameters())).load_state_dict(content["optimizer_state_dict"])
    assert torch.equal(
        optimizer.state[model.head.bias]["exp_avg"], tensors(run)["optimizer/state/model.head.bias/exp_avg"]
    )
    update(model, optimizer)
    assert optimizer.state[model.head.bias]["step"] == 22
    assert (content["epoch"], content["step"], content["loss"]) == (2, 21, column(run)[-1])
    tiny("back", "fork=out.pt", "trainer.epochs=4", "trainer.stop_at=21")
    assert_equal_tensors(tensors("back"), tensors(run))


def test_export_can_choose_the_best_checkpoint_or_the_ema(straight):
    run = straight("trainer.ema=0.9", "eval.monitor=loss", "eval.mode=max")
    harness("export", run, "--ema", "-o", "ema.safetensors")
    assert_equal_tensors(safetensors.torch.load_file("ema.safetensors"), weights_of(run, "ema"))
    harness("export", run, "--best", "-o", "best.pt")
    assert torch.load("best.pt")["step"] == status(run)["best"]["step"] < 21
    assert "no EMA weights" in refused("export", straight(), "--ema", "-o", "none.pt")


def test_a_custom_optimizer_takes_over_each_groups_settings(theirs):
    model = theirs[0]
    optimizer = mine.without_decay_on_biases(model, 0.004)
    optimizer.param_groups[1].update(lr=0.007, betas=(0.5, 0.6))
    update(model, optimizer)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "theirs.pt")
    custom = ("optimizer=custom", "optimizer._target_=mine.without_decay_on_biases", "scheduler=constant")
    tiny("run", "fork=theirs.pt", *custom, "trainer.stop_at=1")
    groups = manifest("run")["state"]["optimizer"]["param_groups"]
    assert [group["lr"] for group in groups] == [0.004, 0.007] and groups[1]["betas"] == [0.5, 0.6]


def test_a_fork_can_thaw_frozen_layers_and_their_export_fits_a_plain_optimizer():
    tiny("parent", "model._target_=mine.Frozen", "trainer.stop_at=5")
    harness("export", "parent", "-o", "out.pt")
    torch.optim.SGD(mine.Net().parameters()).load_state_dict(torch.load("out.pt")["optimizer_state_dict"])
    harness("train", "fork=parent", "model._target_=mine.Net")
    assert not torch.equal(weights_of(only_run())["body.0.weight"], weights_of("parent")["body.0.weight"])
