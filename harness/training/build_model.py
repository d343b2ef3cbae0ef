"""This module builds the model and the task from their settings, and puts the model on its device."""

import functools
import inspect
import math
from typing import Any

import torch
from torch import nn

from harness.config.schema import Config
from harness.config.settings import kind_of, options_of
from harness.data import permutation
from harness.models import airbench, mlp, resnet
from harness.runtime import console, seeding
from harness.runtime.errors import InputError
from harness.runtime.hardware import capabilities, devices
from harness.runtime.ranks import Ranks
from harness.runtime.seeding import Seeder
from harness.training import dry_run, fine_tuning, targets, tasks
from harness.training.inputs.description import Description
from harness.training.inputs.splits import Split, Splits
from harness.training.step import StepOptions

_WHITENING_SAMPLES = 1000
_TASK_ARGUMENTS = {"loss": ("model", "batch", "objective"), "evaluate": ("model", "batch")}


def task_module(config: Config, task: tasks.Task, data: Splits, description: Description) -> tasks.TaskModule:
    """Build a new model, freeze what the config names, and return it bound to the task on the data's device.

    With `trainer.meta_init` its weights are yet to be made or loaded, and under FSDP it has no memory for them yet.
    """
    built = tasks.TaskModule(_training_model(config, data, description), task)
    if config.trainer.meta_init and config.strategy != "fsdp":
        from harness.training.parallel import meta_init

        meta_init.allocate(built.model, data.device)
    if isinstance(built.model, airbench.Airbench):
        built.model.fit_whitening(_images_to_whiten(config, data))
    fine_tuning.freeze(built.model, config.trainer.freeze, config.trainer.train_only)
    if config.trainer.eval_modules == "train":
        built.model.train()
    _place(built, data, StepOptions.of(config, data.device), config.trainer.channels_last)
    return built


def _images_to_whiten(config: Config, data: Splits) -> torch.Tensor:
    """Return the training images that the whitening layer is fitted to. In class folders the first are of one class."""
    count = config.model.get("whiten_on")
    if not count:
        return data.train.first(_WHITENING_SAMPLES)[0]
    if not isinstance(data.train, Split):
        raise InputError("model.whiten_on draws images at random, which a stream does not allow. Set it to null.")
    mixed = permutation.shuffled(len(data.train), seeding.generator(config.seed, "whitening"))
    return Split(data.train.source, data.train.chosen(mixed[:count])).first(count)[0]


def warn_of_one_class_whitening(config: Config, task: tasks.Task, data: Splits) -> None:
    """Warn if a new model's whitening layer was fitted to the first images, and those are all of one class."""
    takes_first_images = kind_of(config.model) == "airbench" and not config.model.get("whiten_on")
    if not takes_first_images or data.streams or not isinstance(task, tasks.Classify):
        return
    labels = tasks.target_of(data.train.first(_WHITENING_SAMPLES))
    if (labels == labels[0]).all():
        console.warn(
            f"The whitening layer is fitted to the first {len(labels):,} training images, which are all of one class. "
            "To fit it to a mixed sample, start a new run with model.whiten_on=5000"
        )


def _training_model(config: Config, data: Splits, description: Description) -> nn.Module:
    construct = functools.partial(model, config.model, description, data.root, config.seed, data.device)
    if not config.trainer.meta_init:
        return construct()
    from harness.training.parallel import meta_init

    return meta_init.build(construct)


def initialise(built: nn.Module, config: Config, data: Splits, description: Description, ranks: Ranks) -> None:
    """Make a new run's first weights under `trainer.meta_init`, except those that `fork` or `init_from` will load."""
    from harness.training.parallel import meta_init

    names = [name for name, _ in built.named_parameters(remove_duplicate=False)]
    if config.fork or config.init_from:
        names = [name for name in names if any(fine_tuning.matches(name, pattern) for pattern in config.init_skip)]
    if names:
        meta_init.initialise(built, _training_model(config, data, description), set(names), config.seed, ranks)


def model(
    settings: dict[str, Any], data: Description, root: str, seed: int, device: torch.device, pretrained: bool = True
) -> nn.Module:
    """Build the model that `model.*` describes. It has the same initial weights each time, and on every rank.

    `pretrained=False` spares the download of torchvision's weights where the caller will load its own.
    """
    kind = kind_of(settings)
    options = options_of(settings)
    if kind == "custom":
        Seeder(seed, "model", devices=devices.seeders([device])).reseed()  # it may build on the device
        built = targets.build("model", options, root)
        if not isinstance(built, nn.Module):
            raise InputError(f"model._target_ gave a {type(built).__name__}. It must give an nn.Module.")
        if any(cls.__name__ == "LightningModule" for cls in type(built).__mro__):  # by name, to spare the import
            raise InputError(
                f"model._target_ gave a LightningModule ({type(built).__name__}), whose training_step and "
                "configure_optimizers would be ignored here. Keep its Trainer, and add harness.attach(trainer, path) "
                "before trainer.fit. Or give the plain nn.Module that is inside it."
            )
        # Pretrained models arrive wholly in eval mode. Where only parts are in it, that is the user's choice.
        return built if built.training else built.train()
    shape = data.shape or []
    outputs = data.outputs or 0
    Seeder(seed, "model").reseed()
    if kind == "gan":
        return mlp.Gan(math.prod(shape), **options)
    if kind == "mlp":
        layers = mlp.mlp(math.prod(shape), outputs=outputs, **options)
        return layers.append(mlp.Rescale(*data.target_scale)) if data.target_scale else layers
    return _image_model(kind, options, shape, outputs, pretrained)


def _image_model(kind: str, options: dict[str, Any], shape: list[int], outputs: int, pretrained: bool) -> nn.Module:
    """Build a built-in convolutional network for images of `shape`, which is (channels, height, width)."""
    if len(shape) != 3:
        raise InputError(f"model={kind} needs images, and these samples are {list(shape)}. Add data=cifar10.")
    channels = shape[0]
    if kind == "torchvision":
        from harness.models.pretrained import classifier  # torchvision takes a while to import

        if channels != 3:
            raise InputError(f"torchvision's models take three channels, and this data has {channels}. Choose another.")
        # These two rescale their input only if they are built with pretrained weights.
        needs_weights = pretrained or options["name"] in ("googlenet", "inception_v3")
        return classifier(options["name"], options["weights"] if needs_weights else None, outputs)
    if kind == "airbench":
        most_blocks = airbench.most_blocks(min(shape[1:]))
        if not 0 < len(options["widths"]) <= most_blocks:
            raise InputError(f"model.widths needs 1 to {most_blocks} blocks for images of {shape[-1]} px. Correct it.")
        return airbench.Airbench(channels, outputs, options["widths"], options["views"])
    if kind == "resnet20":
        return resnet.resnet20(channels, outputs)
    wanted = options["outputs"] or outputs
    if wanted < outputs:
        raise InputError(f"model.outputs={wanted} is too few for {outputs} classes. Raise it.")
    return resnet.resnet50(channels, wanted, options["stem"])


def task(config: Config, data: Splits) -> tasks.Task:
    """Build the task that `task.*` describes. For `task=auto`, the model and the data's targets decide."""
    kind = kind_of(config.task)
    options = options_of(config.task)
    if kind == "custom":
        return _own_task(options, data, config.seed)
    is_gan = kind_of(config.model) == "gan"
    if kind == "gan" or (kind == "auto" and is_gan):
        return tasks.Gan()
    if is_gan:
        raise InputError(f"model=gan does not go with task={kind}. Use task=gan.")
    if kind == "causal_lm":
        return tasks.CausalLm()
    has_classes = data.has_classes()
    if kind == "classify" and data.kind == "synthetic":
        raise InputError("data=synthetic has no classes. Use task=regress.")
    if kind == "regress" or (kind == "auto" and not has_classes):
        return tasks.Regress()
    return tasks.Classify(**options)


def _own_task(options: dict[str, Any], data: Splits, seed: int) -> tasks.Task:
    """Build the user's task, and check that it has the methods that this run will call."""
    Seeder(seed, "task", devices=devices.seeders([data.device])).reseed()
    built = targets.build("task", options, data.root)
    will_evaluate = len(data.named) > 1
    for method in ("loss", "evaluate") if will_evaluate else ("loss",):
        if not callable(getattr(built, method, None)):
            raise InputError(f"The task {options['_target_']} has no {method} method. Give it one.")
        try:
            inspect.signature(getattr(built, method)).bind(*_TASK_ARGUMENTS[method])
        except TypeError:
            raise InputError(f"The task's {method} method must take ({', '.join(_TASK_ARGUMENTS[method])}).") from None
    if isinstance(built, nn.Module):
        if any(parameter.requires_grad for parameter in built.parameters()):
            raise InputError(
                "The task has parameters that would never be trained. Move them into the model, or freeze them."
            )
        built.to(data.device)
    return built


def _place(task_module: tasks.TaskModule, data: Splits, options: StepOptions, channels_last: bool) -> None:
    """Move the model to its device and memory format, and give lazy layers their shapes."""
    model = task_module.model
    device = options.device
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
    """Put the model's 2D convolutions, and the batches of built-in images, in that memory format."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            module.to(memory_format=memory_format)
    data.set_channels_last(memory_format == torch.channels_last)


def warn_of_surprises(task_module: tasks.TaskModule) -> None:
    """Warn about modules that will stay in eval mode, and about random generators that no checkpoint will hold."""
    modules = dict(task_module.model.named_modules(prefix="model"))
    in_eval_mode = []
    for name, module in modules.items():
        parent = modules[name.rpartition(".")[0] or name]
        if parent.training and not module.training:
            in_eval_mode.append(name)
    if in_eval_mode:
        console.warn(
            "These stay in eval mode, so their dropout is off and their BatchNorm frozen: "
            f"{console.some(in_eval_mode)}. To change that: trainer.eval_modules=train"
        )

    owners: dict[str, Any] = dict(modules)
    if not hasattr(task_module.task, "state_dict"):
        owners["task"] = task_module.task
    generators = []
    for name, owner in owners.items():
        has_extra_state = getattr(type(owner), "get_extra_state", None) not in (None, nn.Module.get_extra_state)
        if not has_extra_state:
            attributes = getattr(owner, "__dict__", {})
            generators += [
                f"{name}.{key}" for key, value in attributes.items() if isinstance(value, seeding.GENERATORS)
            ]
    if generators:
        console.warn(
            f"No checkpoint holds the state of {console.some(generators)}, so a resume will draw other numbers from "
            "it. Draw from the global generators, or return its state from get_extra_state."
        )
