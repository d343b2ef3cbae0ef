"""Tracked state is restored into the script's own objects, or refused with advice that works."""

import collections
import dataclasses
import itertools
import random
import threading
import time
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

from harness import InputError
from harness.checkpoint import manifest, store, tree
from harness.checkpoint.live.opaque import Opaque
from harness.checkpoint.state import State, digest_of

from saved_state import FOLDER, assert_continues, save, tracking


class Transition(NamedTuple):
    observation: object
    reward: object


class Rebinding:
    def __init__(self, thing):
        self.thing = thing

    def state_dict(self):
        return {"it": self.thing}

    def load_state_dict(self, state):
        self.thing = state["it"]


class Forgetful:
    """Its state_dict leaves the thing out."""

    def __init__(self, thing):
        self.thing = thing

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


THINGS = {
    "tensor": (lambda: torch.zeros(2), lambda x: x.add_(1).tolist()),
    "array": (lambda: np.zeros(2), lambda x: np.add(x, 1, out=x).tolist()),
    "deque": (lambda: collections.deque([0], 4), lambda x: x.append(x[-1] + 1) or list(x)),
    "list": (list, lambda x: x.append(len(x)) or list(x)),
    "set": (set, lambda x: x.add(len(x)) or sorted(x)),
    "defaultdict": (lambda: collections.defaultdict(int), lambda x: (x[len(x)], len(x))),
    "numpy": (lambda: np.random.default_rng(0), lambda x: x.random()),
    "philox": (lambda: np.random.Generator(np.random.Philox(0)), lambda x: x.random()),
    "legacy": (lambda: np.random.RandomState(0), lambda x: x.randn()),
    "python": (lambda: random.Random(0), lambda x: x.gauss(0, 1)),
    "torch": (lambda: torch.Generator().manual_seed(0), lambda x: torch.rand(1, generator=x).item()),
}
PLACES = {
    "alone": lambda x: x,
    "deep": lambda x: {"a": [1, (collections.deque([{3: Transition(x, 0)}]),)]},
    "tuple": lambda x: (x, 1),
    "state_dict": lambda x: Rebinding({"inner": x}),
    "left out": lambda x: Forgetful(Forgetful(x)),
    "opaque": lambda x: Opaque([Rebinding(x)]),
}


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
@pytest.mark.parametrize(("make", "advance"), THINGS.values(), ids=THINGS)
def test_the_scripts_own_name_for_a_value_stays_good(make, advance, place):
    def script():
        thing = make()
        return {"state": place(thing)}, lambda: advance(thing)

    assert_continues(script)


def test_an_object_that_the_script_has_replaced_is_not_written_into():
    def script():
        model, start = nn.Linear(1, 1, bias=False).requires_grad_(False), torch.zeros(1)
        model.weight.zero_()
        state = {"hidden": start, "other": start, "best": model.state_dict()}

        def step():
            state["best"] = {"weight": model.weight.clone()}
            state["hidden"] = state["hidden"] + 1
            return model.weight.add_(1).item(), state["hidden"].item(), state["other"].item(), start.item()

        return {"model": model, "state": state}, step

    assert_continues(script)


def test_a_value_that_joins_a_tracked_dict_later_is_rolled_back_in_place():
    state = tracking(notes=(notes := {}))
    total = notes.setdefault("total", torch.ones(1))
    saved = save(state)
    total.add_(1)
    state.roll_back_to(saved)
    assert notes["total"] is total and total == 1


def test_a_buffer_that_no_state_dict_holds_is_restored_in_place():
    def script():
        model = nn.Module()
        model.register_buffer("calls", calls := torch.zeros(1), persistent=False)
        return {"model": model}, lambda: calls.add_(1).item()

    assert_continues(script)


@pytest.mark.parametrize("schedule", ["tensor", "group", "scheduler", "new tensors"])
def test_a_learning_rate_stays_the_scripts_own(schedule):
    def script():
        weight, lr = torch.ones(1, requires_grad=True), torch.tensor(0.5)
        optimizer = torch.optim.Adam([weight], lr)
        group = optimizer.param_groups[0]
        more = {"decay": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)} if schedule == "scheduler" else {}

        def step():
            weight.grad = torch.ones(1)
            optimizer.step()
            if schedule == "tensor":
                lr.mul_(0.9)
            elif schedule == "scheduler":
                more["decay"].step()
            else:
                group["lr"] = group["lr"] * (lr if schedule == "new tensors" else 0.9)
            return weight.item(), lr.item(), optimizer.param_groups[0]["lr"] is lr

        return {"weight": weight, "optimizer": optimizer, **more}, step

    assert_continues(script)


class Agent(Forgetful):
    def __init__(self):
        self.updates, self.target, self.lock = 0, nn.Linear(1, 1), threading.Lock()
        nn.init.zeros_(self.target.bias)

    def step(self):
        self.updates += 1
        self.late = getattr(self, "late", 0) + 2
        return self.updates, self.late, self.target.bias.data.add_(1).item()


class WarmingUp(torch.optim.SGD):
    calls = 0

    def step(self):
        self.calls += 1
        return self.calls


class Window(collections.deque):
    seen = 0

    def step(self):
        self.seen += 1
        return self.seen


@pytest.mark.parametrize(
    "make", [Agent, Window, lambda: WarmingUp([WEIGHT], 0.1)], ids=["object", "deque", "optimizer"]
)
def test_attributes_that_a_state_dict_leaves_out_are_saved_with_it(make, capsys):
    def script():
        thing = make()
        return {"weight": WEIGHT, "thing": thing}, thing.step

    assert_continues(script)
    assert "Warning" not in capsys.readouterr().err


WEIGHT = torch.ones(1, requires_grad=True)


def test_a_left_out_timer_is_no_difference_between_states():
    state = tracking(timer=(timer := Forgetful(0.0)))
    digests = set()
    for _ in range(2):
        timer.thing = time.perf_counter()
        digests |= {manifest.digest(state.leaves()), manifest.digest(save(state).leaves())}
    assert len(digests) == 1


def test_complete_objects_and_library_classes_gain_no_entry_and_no_warning(capsys):
    model = nn.Linear(1, 1)
    optimizer = type("Mine", (torch.optim.Adam,), {"__module__": __name__})(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 9)
    scaler, counter = torch.amp.GradScaler("cpu"), Rebinding(0)
    state = tracking(model=model, optimizer=optimizer, scheduler=scheduler, scaler=scaler, counter=counter)
    scaler.scale(model(torch.ones(1))).backward()
    scaler.step(optimizer), scaler.update(), scheduler.step()
    counter.thing += 1
    saved = save(state)
    assert list(saved.state) == ["model", "optimizer", "scheduler", "scaler", "counter"]
    assert b"replaced" not in manifest.encode(saved) and not capsys.readouterr().err


def test_a_left_out_attribute_that_cannot_be_saved_is_named_and_opaque_saves_it(capsys):
    state = tracking(feed=(feed := Forgetful(None)))
    feed.thing = iter([1, 2, 3])
    save(state), save(state)
    said = capsys.readouterr().err
    assert said.count("feed.thing changes and is not saved") == 1 and "feed=harness.Opaque" in said
    state = tracking(feed=Opaque(feed := Forgetful(None)))
    feed.thing = iter([1, 2, 3])
    next(feed.thing), save(state)
    tracking(feed=Opaque(feed := Forgetful(None)))
    assert next(feed.thing) == 2


def test_a_left_out_object_that_appears_in_training_is_named_until_it_is_made_before_tracking(capsys):
    state = tracking(agent=(agent := Forgetful(None)))
    agent.thing = Episode(3)
    save(state)
    tracking(agent=Forgetful(None))
    assert "agent.thing.length is not restored" in capsys.readouterr().err
    tracking(agent=(agent := Forgetful(Episode(0))))
    assert agent.thing == Episode(3)


@dataclasses.dataclass
class Episode:
    length: int


def test_the_advice_for_an_item_that_cannot_be_saved_works_in_the_same_run():
    state = tracking(episodes=(episodes := [1]))
    episodes.append(2), save(state), episodes.append(Episode(3))
    with pytest.raises(InputError, match=r"episodes/2 is a Episode.*episodes=harness.Opaque"):
        save(state)
    state = tracking(episodes=Opaque(episodes := [1]))
    episodes.append(Episode(3)), save(state)
    tracking(episodes=Opaque(episodes := [1]))
    assert episodes == [1, 2, Episode(3)]


@pytest.mark.parametrize(
    ("make", "advice", "follow"),
    [
        (lambda: 3, "Keep it in a dict", lambda thing: {"it": thing}),
        (lambda: Episode(3), r"thing=harness.Opaque", Opaque),
        (lambda: {"it": Episode(3)}, r"thing=harness.Opaque", Opaque),
        (lambda: np.array([{}, 1]), r"thing=harness.Opaque", Opaque),
        (lambda: {"it": Opaque(Episode(3))}, r"thing=harness.Opaque", Opaque),
        (lambda: range(3), "Opaque", lambda thing: Opaque({"it": thing})),
    ],
)
def test_what_cannot_be_tracked_is_refused_at_once_with_advice_that_works(make, advice, follow):
    with pytest.raises(InputError, match=advice):
        tracking(thing=make())
    save(tracking(thing=follow(make())))
    tracking(thing=follow(make()))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda size: {"it": collections.deque(maxlen=size)}, "thing/it .* maxlen=2 in the checkpoint"),
        (lambda size: [np.zeros(size)], r"thing/0 .* float64 \[2\] in the checkpoint"),
        (torch.zeros, "Create thing with the shape"),
        (lambda size: random.Random() if size == 2 else np.random.default_rng(), "Create it as it was"),
    ],
)
def test_an_object_that_cannot_take_the_saved_state_is_refused_until_it_is_made_as_it_was(make, message):
    save(tracking(thing=make(2)))
    with pytest.raises(InputError, match=message):
        tracking(thing=make(3))
    tracking(thing=make(2))


TRANSITIONS = {
    "tuples": lambda n: (np.full(4, n, np.float32), n % 3, n / 7, n % 2 == 0, None if n % 5 else np.float32(n)),
    "namedtuples": lambda n: Transition(torch.full([4], n), n / 7),
    "dicts": lambda n: {"observation": np.full(1 + n % 3, n), "info": {"why": "ok" if n % 9 else "done"}},
}


@pytest.mark.parametrize(("form", "count"), [("tuples", 100_000), ("namedtuples", 5000), ("dicts", 5000)])
def test_a_replay_buffer_takes_a_few_tensors_and_about_its_bytes(form, count):
    state = tracking(replay=(replay := collections.deque(maxlen=count)))
    replay.extend(map(TRANSITIONS[form], range(count)))
    saved = save(state)
    assert len(saved.tensors) < 30 and len(manifest.encode(saved)) < 10_000
    assert saved.files["state.safetensors"]["bytes"] < 50 * count
    tracking(replay=(restored := collections.deque(maxlen=count)))
    assert len(restored) == count and digest_of(restored) == digest_of(replay)
    for index in (0, 1, 9, count // 2, count - 1):
        assert repr(restored[index]) == repr(replay[index]) and type(restored[index]) is type(replay[index])


def test_a_full_replay_buffer_moves_on_without_a_long_list_of_what_was_replaced():
    def script():
        frames = [np.full(1, n) for n in range(2001)]
        replay = collections.deque(itertools.pairwise(frames), 2000)

        def step():
            replay.append((replay[-1][1], replay[-1][1] + 1))
            return replay[0], replay[-1], frames[:9]

        return {"replay": replay}, step

    assert_continues(script)
    assert store.verify(FOLDER, 1).replaced == ["replay/*"]


def test_a_checkpoint_without_packing_classes_or_a_list_of_replaced_objects_restores_and_verifies(monkeypatch, capsys):
    def objects():
        return {"replay": [], "notes": {"hidden": start, "last": Transition(torch.zeros(1), 0)}}

    start = torch.zeros(1)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(tree, "MOST_ITEMS", 10_000)
        earlier_release.setattr(tree.packing, "is_namedtuple", lambda value: False)
        earlier_release.setattr(State, "replaced", property(lambda _: None, lambda *_: None), raising=False)
        state = tracking(**(before := objects()))
        before["replay"].extend((n, n / 2) for n in range(2000))
        before["notes"]["hidden"] = start + 1
        assert not tree.is_packed(save(state).state)
    tracking(**(after := objects()))
    assert after["replay"] == before["replay"] and after["notes"]["hidden"] == 1 and start == 0
    assert "restored as new objects: notes/hidden" in capsys.readouterr().err
