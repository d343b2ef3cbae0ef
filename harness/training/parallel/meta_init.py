"""This module implements `trainer.meta_init`: a model is built without its weights, and gets them after sharding.

While the constructor runs, each parameter moves to the meta device as it is registered. Buffers stay real. The first
weights are then made one module at a time, on the CPU, from a seed that follows from the module's name. So they are
the same on any number of ranks. Under FSDP the ranks take turns, and each scatters the modules that it has made.
"""

import contextlib
import inspect
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from harness.checkpoint import shards
from harness.runtime import console, torch_private
from harness.runtime.errors import InputError
from harness.runtime.ranks import Ranks
from harness.runtime.seeding import Seeder

MOST_WHOLE_BYTES = 256 << 20  # of parameters that every rank's constructor makes whole, before a warning
_LOADING = "copying from a non-meta parameter"  # `load_state_dict` only warns that it does nothing
_HAS_WEIGHTS = (
    "The model's constructor brings weights of its own{which}, and trainer.meta_init would lose them. "
    "Build it without them and load them with init_from=PATH, or drop trainer.meta_init."
)


def build(construct: Callable[[], nn.Module]) -> nn.Module:
    """Construct a model whose parameters are on the meta device, if their module can initialise them again."""
    embeddings = []

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if nn.parameter.is_lazy(parameter):
            raise InputError(f"trainer.meta_init cannot shape a {type(module).__name__}. Give that layer its sizes.")
        if parameter.is_meta or type(parameter) is not nn.Parameter or not _resetter(module):
            return None
        if getattr(getattr(module, name, None), "is_meta", False):
            raise InputError(_HAS_WEIGHTS.format(which=f" for a {type(module).__name__}"))
        moved = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            embeddings.append(moved)
        return moved

    hook = register_module_parameter_registration_hook(to_meta)  # type: ignore[arg-type]
    with hook, warnings.catch_warnings():
        warnings.filterwarnings("error", f".*{_LOADING}", UserWarning)
        try:
            model = construct()
        except (RuntimeError, UserWarning) as problem:
            if _LOADING in str(problem) or "trainer.meta_init" in str(problem):  # `load_state_dict` wraps ours
                raise InputError(_HAS_WEIGHTS.format(which="")) from None
            if "meta" not in str(problem).lower():
                raise
            cause = str(problem).splitlines()[0]
            raise InputError(
                f"The model's constructor needs its weights, and with trainer.meta_init has none yet: {cause}\n"
                "Let it neither move nor read them, or drop trainer.meta_init."
            ) from None
    if not all(torch_private.count_changes([weight]) for weight in embeddings):  # `from_pretrained` draws nothing
        raise InputError(_HAS_WEIGHTS.format(which=" for an Embedding"))
    in_state = set(map(id, model.state_dict(keep_vars=True).values()))
    if unsaved := [name for name, parameter in model.named_parameters() if id(parameter) not in in_state]:
        raise InputError(
            f"The model's state_dict leaves out {console.some(unsaved, 3)}, which with trainer.meta_init a resume "
            "could get from nowhere. Keep all parameters in it, or drop trainer.meta_init."
        )
    if empty := [name for name, buffer in model.named_buffers() if buffer.is_meta]:
        raise InputError(
            f"With trainer.meta_init, {console.some(empty, 3)} would have no values. Make each buffer on the CPU, and "
            "not from a weight, or drop trainer.meta_init."
        )
    return model


def allocate(model: nn.Module, device: torch.device) -> None:
    """Give a model from `build`, sharded or not, parameters of zeros on the device. Ties and buffers are kept."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    aliases = _aliases(model)
    model.to_empty(device=device)
    for name, buffer in buffers.items():
        _put(model, name, buffer.to(device))
    for first, names in aliases.items():
        parameter = model.get_parameter(first)
        shards.local(parameter.detach()).zero_()
        for name in names:
            if model.get_parameter(name) is not parameter:
                _put(model, name, parameter)


@torch.no_grad()
def initialise(model: nn.Module, blank: nn.Module, wanted: Collection[str], seed: int, ranks: Ranks) -> None:
    """Give the `wanted` parameters their first weights. All ranks must call this together.

    `blank` is a second model from `build`, which is not sharded, and is used up.
    """
    maker = _Maker(blank, seed)
    owners = [owner for owner, names in maker.names.items() if any(name in wanted for name in names)]
    if not any(map(shards.is_sharded, model.parameters())):
        ranks = Ranks()  # each rank holds it all, and so makes it all
    made: dict[str, torch.Tensor] = {}
    for first in range(0, len(owners), ranks.size):
        turn = owners[first : first + ranks.size]

        def make_own(turn: list[str] = turn) -> None:
            made.clear()
            if ranks.rank < len(turn):
                made.update(maker.make(turn[ranks.rank]))

        ranks.on_each(make_own, lambda _: None)
        for source, owner in enumerate(turn):
            for name in filter(wanted.__contains__, maker.names[owner]):
                _hand_out(made.get(name), model.get_parameter(name), source)
    if overwritten := [name for names in ranks.gather(maker.overwritten) for name in names]:
        console.warn(
            f"The model's constructor writes to {console.some(overwritten, 3)}, and trainer.meta_init does not repeat "
            "that. Move it into a method of the model named init_weights, which takes no arguments."
        )


def _hand_out(whole: torch.Tensor | None, parameter: nn.Parameter, source: int) -> None:
    """Fill a parameter from a whole tensor, which only the rank `source` has if the parameter is sharded."""
    if shards.is_sharded(parameter):
        whole = torch.empty(parameter.shape, dtype=parameter.dtype, device=parameter.device) if whole is None else whole
        whole = shards.cut(whole, like=parameter, source=source)
    assert whole is not None
    parameter.copy_(whole)


class _Maker:
    """A `_Maker` makes one module's own parameters at a time, while all others are on the meta device."""

    def __init__(self, blank: nn.Module, seed: int) -> None:
        self._blank = blank
        self._seed = seed
        self._aliases = _aliases(blank)
        self.names: dict[str, list[str]] = defaultdict(list)  # of the parameters, by the name of their module
        self.overwritten: list[str] = []  # those that the constructor wrote to more often than `make` has
        self._constructed: dict[str, torch.Tensor] = {}  # those that never left the CPU
        self._writes: dict[str, int] = {}
        for name, parameter in list(blank.named_parameters()):
            self.names[name.rpartition(".")[0]].append(name)
            if parameter.is_meta:
                self._writes[name] = torch_private.count_changes([parameter])
            else:
                self._constructed[name] = parameter.detach()
                self._replace(name, parameter.to("meta"))
        if sum(tensor.nbytes for tensor in self._constructed.values()) > MOST_WHOLE_BYTES:
            largest = sorted(self._constructed, key=lambda name: -self._constructed[name].nbytes)
            console.warn(
                f"Every rank builds {console.some(largest, 3)} whole, since their modules have no reset_parameters. "
                "To save that memory, give them one."
            )

    def make(self, owner: str) -> dict[str, torch.Tensor]:
        """Return the first weights of a module's own parameters, by their names in the model."""
        names = self.names[owner]
        for name in names:
            start = self._constructed.pop(name, None)
            if start is None:
                start = torch.empty_like(self._blank.get_parameter(name), device="cpu")
                start.fill_(math.nan if start.is_floating_point() else 0)
            self._replace(name, start)
        writes_before = {name: torch_private.count_changes([self._blank.get_parameter(name)]) for name in names}
        Seeder(self._seed, "model", owner).reseed()
        path = owner.split(".") if owner else []
        _run_initialisers([self._blank.get_submodule(".".join(path[:depth])) for depth in range(len(path), -1, -1)])
        made = {name: self._blank.get_parameter(name).detach() for name in names}
        for name, tensor in made.items():
            if tensor.is_meta or (name in self._writes and tensor.isnan().any()):
                raise InputError(
                    f"With trainer.meta_init, nothing initialises all of {name}. Fill it in place, in its module's "
                    "reset_parameters or in a method of the model named init_weights, which takes no arguments."
                )
            if torch_private.count_changes([tensor]) - writes_before[name] < self._writes.get(name, 0):
                self.overwritten.append(name)
            self._replace(name, tensor.to("meta"))
        return made

    def _replace(self, name: str, tensor: torch.Tensor) -> None:
        parameter = nn.Parameter(tensor, requires_grad=False)
        for alias in self._aliases[name]:
            _put(self._blank, alias, parameter)


def _run_initialisers(lineage: list[nn.Module]) -> None:
    """Call the initialisers of a module and of those around it, from the inside out, as constructors would."""
    for depth, module in enumerate(lineage, 1):
        if reset := _resetter(module):
            reset()
        for_each = getattr(module, "_init_weights", None)  # transformers, timm and nanoGPT apply this to each module
        if for_each and _takes(for_each, 1):
            for inner in lineage[:depth]:
                for_each(inner)
        elif for_each and _takes(for_each, 0):
            for_each()
        for_all = getattr(module, "init_weights", None)
        # The one that transformers' models inherit only applies `_init_weights` once more, to the whole model.
        is_inherited = str(getattr(for_all, "__module__", "")).startswith("transformers.")
        if for_all and not is_inherited and _takes(for_all, 0):  # one with arguments is for an outer module to call
            for_all()


def _resetter(module: nn.Module) -> Callable[[], object] | None:
    return getattr(module, "reset_parameters", None) or getattr(module, torch_private.RESET, None)


def _takes(method: Callable[..., object], count: int) -> bool:
    with contextlib.suppress(TypeError):
        return bool(inspect.signature(method).bind(*range(count)))
    return False


def _aliases(model: nn.Module) -> dict[str, list[str]]:
    """Return all the names of each parameter, under the first of them. A tied one has several."""
    by_id = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        by_id[id(parameter)].append(name)
    return {names[0]: names for names in by_id.values()}


def _put(model: nn.Module, name: str, tensor: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)
