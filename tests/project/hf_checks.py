"""Checks that need transformers in their own process: the refusals, and the private members that the host uses."""

import inspect
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
import trl
from transformers import Trainer

import harness
from harness.integrations import transformers_private, transformers_settings
from harness.runtime.errors import InputError


def trainer(cls=Trainer, **arguments):
    args = transformers.TrainingArguments("output", use_cpu=True, dataloader_pin_memory=False, **arguments)
    return cls(torch.nn.Linear(1, 1), args, train_dataset=[{"input": torch.ones(1)}])


def refuses(subject, name, **train):
    with pytest.raises(InputError, match=name):
        harness.attach(subject, "run")
        subject.train(**train)
    assert not list(Path().glob("run/checkpoints/step-*"))


class OwnLoop(Trainer):
    def _inner_training_loop(self, **_):
        raise AssertionError


class OwnLoader(Trainer):
    def get_train_dataloader(self):
        return [{"input": torch.ones(1, 1)}]


for name, value in [("auto_find_batch_size", True), ("ignore_data_skip", True), ("dataloader_in_order", False)]:
    refuses(trainer(**{name: value}), name)
# These are set afterwards, since the trainer would ask for libraries and devices that the tests do not have.
for argument, value, name in [
    ("deepspeed", "zero3.json", "DeepSpeed"),
    ("fsdp", True, "FSDP"),
    ("optim", "galore_adamw_layerwise", "galore_adamw_layerwise"),
    ("enable_jit_checkpoint", True, "enable_jit_checkpoint"),
]:
    subject = trainer()
    setattr(subject.args, argument, value)
    refuses(subject, name)
with mock.patch.object(transformers_settings.transformers, "__version__", "4.57.1"):
    refuses(trainer(), "4.57.1")
refuses(trainer(OwnLoop), "OwnLoop")
refuses(trainer(), "resume_from_checkpoint", resume_from_checkpoint=True)
refuses(trainer(), "hyperparameter_search", trial={})
assert not Path("run").exists()
refuses(trainer(OwnLoader), "get_train_dataloader")

for method in transformers_private.hooks(mock.Mock()):
    callers = (Trainer._inner_training_loop, Trainer._finalize_training)
    assert any(method in caller.__code__.co_names for caller in callers), method
epoch_parameters = inspect.signature(Trainer._run_epoch).parameters
assert {"epoch", "resume_from_checkpoint", "steps_trained_in_current_epoch"} <= epoch_parameters.keys()
assert "_internal_call" in inspect.signature(Trainer.save_model).parameters
assigned = {*Trainer._inner_training_loop.__code__.co_names, *inspect.unwrap(trl.SFTTrainer.__init__).__code__.co_names}
assert {*transformers_private.RUNNING_SUMS, "_initial_global_step"} <= assigned
assert "self._buffered_inputs =" in (Path(trl.__file__).parent / "trainer/grpo_trainer.py").read_text()
