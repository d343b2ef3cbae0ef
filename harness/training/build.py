"""From a config to the model, the task and the optimizers."""

import functools
import inspect
import math
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from harness.checkpoint import optimizers
from harness.config.schema import Config
from harness.config.settings import kind_of, options_of
from harness.models import airbench, mlp, resnet
from harness.runtime import console, seeding
from harness.runtime.errors import InputError
from harness.runtime.hardware import capabilities, devices
from harness.runtime.seeding import Seeder
from harness.training import dry_run, fine_tuning, targets, tasks
from harness.training.inputs.splits import Description, Splits
from harness.training.muon import Muon
from harness.training.step import StepOptions

_OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "muon": Muon}
_WHITENING_SAMPLES = 1000
_METHODS = {"loss": ("model", "batch", "objective"), "evaluate": ("model", "batch")}


def task_module(config: Config, task: tasks.Task, data: Splits) -> tasks.TaskModule:
    """A new model with its task, on the data's device."""
    described = data.describe(sized=kind_of(config.model) != "custom")
    built = tasks.TaskModule(model(config.model, described, data.root, config.seed, data.device), task)
    if isinstance(built.model, airbench.Airbench):
        built.model.fit_whitening(data.train.first(_WHITENING_SAMPLES)[0])
    fine_tuning.freeze(built.model, config.trainer.freeze, config.trainer.train_only)
    if config.trainer.eval_modules == "train":
        built.model.train()
    _place(built, data, StepOptions.of(config, data.device), config.trainer.channels_last)
    return built


def model(
    settings: dict[str, Any], data: Description, root: str, seed: int, device: torch.device, pretrained: bool = True
) -> nn.Module:
    """The same initial weights each time, and on every rank."""
    kind, options = kind_of(settings), options_of(settings)
    if kind == "custom":
        Seeder(seed, "model", devices=devices.seeders([device])).reseed()  # it may build on the device
        built = targets.build("model", options, root)
        if not isinstance(built, nn.Module):
            raise InputError(f"model._target_ gave a {type(built).__name__}. It must give an nn.Module.")
        return built if built.training else built.train()  # as pretrained models come; frozen parts may stay
    shape, outputs = data.shape or [], data.outputs or 0
    Seeder(seed, "model").reseed()
    if kind == "gan":
        return mlp.Gan(math.prod(shape), **options)
    if kind == "mlp":
        layers = mlp.mlp(math.prod(shape), outputs=outputs, **options)
        return layers.append(mlp.Rescale(*data.target_scale)) if data.target_scale else layers
    if len(shape) != 3:
        raise InputError(f"model={kind} needs images, and these samples are {list(shape)}. Add data=cifar10.")
    if kind == "torchvision":
        from harness.models.pretrained import classifier  # torchvision takes a while to import

        if shape[0] != 3:
            raise InputError(f"torchvision's models take three channels, and this data has {shape[0]}. Choose another.")
        own_scaling = options["name"] in ("googlenet", "inception_v3")  # which only their weights turn on
        return classifier(options["name"], options["weights"] if pretrained or own_scaling else None, outputs)
    if kind == "airbench":
        if not 0 < len(options["widths"]) <= (most := (min(shape[1:]) - 1).bit_length() - 1):
            raise InputError(f"model.widths needs 1 to {most} blocks for images of {shape[-1]} px. Correct it.")
        return airbench.Airbench(shape[0], outputs, **options)
    if kind == "resnet20":
        return resnet.resnet20(shape[0], outputs)
    if (wanted := options["outputs"] or outputs) < outputs:
        raise InputError(f"model.outputs={wanted} is too few for {outputs} classes. Raise it.")
    return resnet.resnet50(shape[0], wanted, options["stem"])


def task(settings: dict[str, Any], model_settings: dict[str, Any], data: Splits, seed: int) -> tasks.Task:
    kind, options = kind_of(settings), options_of(settings)
    if kind == "custom":
        Seeder(seed, "task", devices=devices.seeders([data.device])).reseed()
        built = targets.build("task", options, data.root)
        for method in ["loss", *(["evaluate"] if len(data.named) > 1 else [])]:
            if not callable(getattr(built, method, None)):
                raise InputError(f"The task {options['_target_']} has no {method} method. Give it one.")
            try:
                inspect.signature(getattr(built, method)).bind(*_METHODS[method])
            except TypeError:
                raise InputError(f"The task's {method} method must take ({', '.join(_METHODS[method])}).") from None
        if isinstance(built, nn.Module):
            if any(one.requires_grad for one in built.parameters()):
                raise InputError(
                    "The task has parameters that would never be trained. Move them into the model, or freeze them."
                )
            built.to(data.device)
        return built
    if kind == "gan" or (kind == "auto" and kind_of(model_settings) == "gan"):
        return tasks.Gan()
    if kind_of(model_settings) == "gan":
        raise InputError(f"model=gan does not go with task={kind}. Use task=gan.")
    if kind == "causal_lm":
        return tasks.CausalLm()
    real_targets = not data.has_classes()
    if kind == "classify" and data.kind == "synthetic":
        raise InputError("data=synthetic has no classes. Use task=regress.")
    return tasks.Regress() if kind == "regress" or (kind == "auto" and real_targets) else tasks.Classify(**options)


def _place(task_module: tasks.TaskModule, data: Splits, options: StepOptions, channels_last: bool) -> None:
    """Move the model to its device and memory format, and give lazy layers their shapes."""
    model, device = task_module.model, options.device
    try_out = functools.partial(dry_run.try_out, task_module, data.train, 2, options.seed, device)
    if options.strategy != "fsdp":  # FSDP moves each layer as it shards it
        model.to(device)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        model.to(device)
        try_out()
    convolves = any(isinstance(module, nn.Conv2d) for module in model.modules())
    if not (convolves and channels_last and capabilities.likes_channels_last(device)):
        return
    if options.strategy == "fsdp":
        console.say("FSDP shards only contiguous weights, so trainer.channels_last is off.")
        return
    _set_format(model, data, torch.channels_last)
    if not options.built_in:
        try:
            try_out()
        except RuntimeError as problem:
            if "view size is not compatible" not in str(problem):
                raise
            console.say("The model calls .view where .reshape would be needed, so trainer.channels_last is off.")
            _set_format(model, data, torch.contiguous_format)


def _set_format(model: nn.Module, data: Splits, memory_format: torch.memory_format) -> None:
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            module.to(memory_format=memory_format)
    data.set_channels_last(memory_format == torch.channels_last)


def optimizer(settings: dict[str, Any], module: nn.Module, data: Splits, step: StepOptions) -> Optimizer:
    kind, options = kind_of(settings), options_of(settings)
    trained: Any = list(module.parameters())  # frozen ones too, so that a fork can thaw them
    if not any(parameter.requires_grad for parameter in trained):
        raise InputError("The model has no parameter to train. Check requires_grad.")
    target = targets.locate("optimizer._target_", options["_target_"]) if kind == "custom" else _OPTIMIZERS[kind]
    arguments = list(inspect.signature(target).parameters) if callable(target) else []
    groups = None if "groups" in arguments else options.pop("groups", None)
    if arguments[:1] == ["model"]:  # a function of the user's that makes its own parameter groups
        if groups:
            raise InputError(f"{options['_target_']} makes its own groups. Drop optimizer.groups.")
        trained = module
    elif kind == "muon":
        if step.strategy == "fsdp" or step.ipex:
            raise InputError("optimizer=muon needs whole, plain weights. Use strategy=ddp, and ipex=false.")
        options["_target_"] = "harness.training.muon.Muon"
    elif kind != "custom":
        options["_target_"] = f"torch.optim.{_OPTIMIZERS[kind].__name__}"
        dense = not any(getattr(one, "sparse", False) is True for one in module.modules())
        real = all(parameter.is_floating_point() for parameter in trained)
        plain = not step.ipex and step.strategy != "fsdp" and not options.get("dampening")
        if dense and real and plain and capabilities.can_fuse(_OPTIMIZERS[kind], step.device, step.precision):
            options["fused"] = True
    if groups:
        trained = fine_tuning.groups(module, groups, [name for name in arguments[1:] if name not in optimizers.FLAGS])
    try:
        built = targets.build("optimizer", options, data.root, trained)
    except ValueError as problem:
        raise InputError(f"The optimizer refuses its settings: {problem}. Correct optimizer.*.") from None
    if not isinstance(built, Optimizer):
        raise InputError(f"optimizer._target_ gave a {type(built).__name__}. It must give a torch optimizer.")
    return built


def name_oddities(task_module: tasks.TaskModule) -> None:
    """Before the first step, speak of what would not train or resume as the user may think."""
    modules = dict(task_module.model.named_modules(prefix="model"))
    resting = [
        name for name, one in modules.items() if not one.training and modules[name.rpartition(".")[0] or name].training
    ]
    if resting:
        console.warn(
            f"These stay in eval mode, so their dropout is off and their BatchNorm frozen: {console.some(resting)}. "
            "To change that: trainer.eval_modules=train"
        )
    owners = {**modules, **({} if hasattr(task_module.task, "state_dict") else {"task": task_module.task})}
    own = [
        f"{name}.{key}"
        for name, owner in owners.items()
        if getattr(type(owner), "get_extra_state", nn.Module.get_extra_state) is nn.Module.get_extra_state
        for key, value in getattr(owner, "__dict__", {}).items()
        if isinstance(value, seeding.GENERATORS)
    ]
    if own:
        console.warn(
            f"No checkpoint holds the state of {console.some(own)}, so a resume will draw other numbers from it. "
            "Draw from the global generators, or return its state from get_extra_state."
        )


def start_momentum(built: Optimizer) -> None:
    """Zeros give the same first step as none. Fused SGD needs them if that step is skipped, or partial."""
    for group in built.param_groups:
        if type(built) is torch.optim.SGD and group["momentum"] and group["fused"] and not group["dampening"]:
            for parameter in group["params"]:
                if parameter.requires_grad and built.state[parameter].get("momentum_buffer") is None:
                    built.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
