import itertools
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from harness import InputError
from harness.checkpoint.live.opaque import Opaque

from saved_state import assert_continues, save, tracking
from support import TINY, column, harness, seams


@pytest.mark.parametrize("vector", [False, True])
def test_a_gymnasium_environment_goes_on_in_place_with_its_wrappers(vector):
    gym = pytest.importorskip("gymnasium")

    def make():
        env = gym.wrappers.NormalizeObservation(gym.make("CartPole-v1", max_episode_steps=4))
        env = gym.wrappers.TransformReward(env, lambda reward: reward / 2)
        return gym.wrappers.Autoreset(gym.wrappers.FrameStackObservation(gym.wrappers.RecordEpisodeStatistics(env), 2))

    def script():
        env = gym.vector.SyncVectorEnv([make, make]) if vector else make()
        env.reset(seed=0)
        actions, inner = env.action_space, (env.envs[0] if vector else env).unwrapped
        actions.seed(0)
        return {"env": Opaque(env)}, lambda: (env.step(actions.sample())[:4], inner.state, inner.np_random.random())

    assert_continues(script)


def test_an_environment_that_pickles_only_its_arguments_keeps_its_state():
    gym = pytest.importorskip("gymnasium")

    class Walk(gym.Env, gym.utils.EzPickle):
        def __init__(self):
            gym.utils.EzPickle.__init__(self)
            self.place = 0

        def step(self):
            self.place += 1
            return self.place

    assert_continues(lambda: ({"env": Opaque(env := Walk())}, env.step))


class Cell:
    __slots__ = ("visits", "world")

    def __init__(self, world):
        self.visits, self.world = 0, world


class World:
    def __init__(self, cells=2):
        self.cells, self.lock, self.turns = [Cell(self) for _ in range(cells)], threading.Lock(), iter(range(99))

    def step(self):
        self.cells.reverse()
        self.cells[0].visits += next(self.turns) + 1
        return [(cell.visits, cell.world is self) for cell in self.cells]


def test_slots_cycles_locks_and_parts_that_change_places_are_restored():
    def script():
        first = (world := World()).cells[0]
        return {"world": Opaque(world)}, lambda: (world.step(), first.visits)

    assert_continues(script)


def test_parts_that_a_new_object_lacks_are_made():
    state = tracking(world=Opaque(before := World(3)))
    before.step(), save(state)
    tracking(world=Opaque(after := World(1)))
    assert after.step() == before.step()


def test_a_tracked_model_inside_is_not_saved_twice_and_the_bytes_are_not_compared():
    world = World()
    world.model = torch.nn.Linear(100, 100)
    state = tracking(model=world.model, world=Opaque(world))
    saved = save(state)
    world.step()
    assert saved.tensors["world"]["shape"][0] < 2000 and state.differences(saved) == []
    assert list(saved.leaves()) == list(state.leaves()) == ["model/weight", "model/bias"]


class Feed:
    def __init__(self):
        self.count, self.batches = 0, (number for number in itertools.count())


class PicklableFeed(Feed):
    def __getstate__(self):
        return {"count": self.count}


def test_what_cannot_be_pickled_is_refused_at_once_with_advice_that_works():
    with pytest.raises(InputError, match=r"feeds\[0\] cannot be pickled.*__getstate__"):
        tracking(feeds=Opaque([Feed()]))
    state = tracking(feeds=Opaque([feed := PicklableFeed()]))
    feed.count = 4
    save(state)
    tracking(feeds=Opaque([feed := PicklableFeed()]))
    assert (feed.count, next(feed.batches)) == (4, 0)
    with pytest.raises(InputError, match="is not the list that the checkpoint has"):
        tracking(feeds=Opaque(World()))


def test_what_cannot_change_in_place_is_refused_with_advice_that_works():
    with pytest.raises(InputError, match="Keep it in a dict"):
        Opaque(iter(range(9)))
    assert_continues(lambda: ({"loose": Opaque(loose := {"it": iter(range(99))})}, lambda: next(loose["it"])))


SCRIPT = """
import signal, sys
import numpy as np, torch
from harness import Run
from harness.checkpoint.live.opaque import Opaque

class Tripwire:
    def __reduce__(self):
        return open, ("unpickled", "w")

class Walk:
    def __init__(self):
        self.random = np.random.default_rng(0)

model, walk = torch.nn.Linear(1, 1), Walk()
with Run(sys.argv[1], progress=False, tensorboard=False) as run:
    run.track(model=model, walk=Opaque(walk))
    while run.step < 6:
        walk.wire = Tripwire()
        if run.step + 1 == int(sys.argv[2]):
            signal.raise_signal(signal.SIGTERM)
        run.end_step(loss=walk.random.random())
"""


def test_only_the_script_that_tracks_it_unpickles_it():
    Path("walk.py").write_text(SCRIPT)
    harness("walk.py", "run", 3, status=143)
    Path("unpickled").unlink(missing_ok=True)
    for command in (["status"], ["check"], ["export", "-o", "out.pt"]):
        harness(command[0], "run", *command[1:])
    fork = ("train", *TINY, "init_from=run", "run.dir=fork")
    assert "weight" in harness(*fork, status=2).text  # it has read the checkpoint, whose model is another
    assert not Path("unpickled").exists()
    harness("walk.py", "run", 0)
    assert Path("unpickled").exists() and "broken" not in str(seams("run"))
    assert column("run") == list(np.random.default_rng(0).random(6))
