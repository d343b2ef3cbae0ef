"""Deep Q-learning on CartPole, with gymnasium: python cartpole.py [STEPS]

The environment, the replay buffer and the episode in progress are all tracked, so a kill loses none of them.
"""

import collections
import copy
import random
import sys

import gymnasium
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from harness import Opaque, Run

BATCH_SIZE, DISCOUNT, WARM_UP_STEPS, TARGET_EVERY = 64, 0.99, 200, 100
steps = int(sys.argv[1]) if sys.argv[1:] else 10_000

with Run("runs/cartpole", every_seconds=10) as run:
    environment = gymnasium.make("CartPole-v1")
    model = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2))
    target = copy.deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    replay = collections.deque(maxlen=100_000)
    # The environment is reset above `track`, which then puts it back to where a resumed run had left it.
    episode = {"observation": environment.reset(seed=0)[0], "reward": 0.0}
    run.track(model=model, target=target, optimizer=optimizer)
    run.track(environment=Opaque(environment), replay=replay, episode=episode)

    while run.step < steps:
        observation = episode["observation"]
        explores = random.random() < max(0.05, 1 - run.step / 3000)
        action = random.randrange(2) if explores else int(model(torch.from_numpy(observation)).argmax())
        following, reward, failed, timed_out, _ = environment.step(action)
        replay.append((observation, action, reward, following, failed))
        episode.update(observation=following, reward=episode["reward"] + reward)
        if failed or timed_out:
            run.log(episode_reward=episode["reward"])
            episode.update(observation=environment.reset()[0], reward=0.0)

        if run.step >= WARM_UP_STEPS:
            columns = zip(*random.sample(replay, BATCH_SIZE), strict=True)
            before, actions, rewards, after, ended = (torch.from_numpy(np.array(column)) for column in columns)
            with torch.no_grad():
                wanted = rewards.float() + DISCOUNT * target(after).amax(1) * ~ended
            loss = F.smooth_l1_loss(model(before).gather(1, actions[:, None])[:, 0], wanted)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log(loss=loss)
        if run.step % TARGET_EVERY == 0:
            target.load_state_dict(model.state_dict())
        run.end_step()
