"""python shapes.py SHAPE FOLDER: training loops as people really write them. Each has 20 steps, five to an epoch.

STOP=term@7 sends SIGTERM during step 7, and STOP=kill@7 SIGKILL. EVERY says how often a checkpoint is saved.
"""

import collections
import copy
import itertools
import os
import random
import signal
import sys

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR, ReduceLROnPlateau, StepLR
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler

import harness

EPOCHS, STEPS = 4, 20
EXACT = {}  # by name: the function
FLAGGED = {}  # by name: the function, and words of which its seam, warning or refusal must have one


def exact(shape):
    EXACT[shape.__name__] = shape


def flagged(*causes):
    return lambda shape: FLAGGED.update({shape.__name__: (shape, causes)})


def rows(count=20, seed=0):
    inputs = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs[:, :2].sin())


def shuffled(count=20, seed=0, **options):
    return DataLoader(rows(count, seed), 4, shuffle=True, **options)


def net():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2))


def tracked(run, **more):
    model = net()
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    run.track(model=model, optimizer=optimizer, **more)
    return model, optimizer


def noise():
    return torch.randn(4, 6), torch.randn(4, 2)


def loss_of(run, model, *batches):
    """Return the mean loss over some batches. This is also where the run is interrupted."""
    how, _, step = os.environ.get("STOP", "@").partition("@")
    if step == str(run.step + 1):
        del os.environ["STOP"]
        run.flush() if how == "kill" else None
        signal.raise_signal(signal.SIGKILL if how == "kill" else signal.SIGTERM)
    return sum((model(inputs) - targets).square().mean() for inputs, targets in batches) / len(batches)


def update(run, model, optimizer, *batches):
    loss = loss_of(run, model, *batches)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    run.log(loss=loss)
    return loss.item()


def validate(model):
    model.eval()
    with torch.no_grad():
        inputs, targets = rows(8, seed=9).tensors
        loss = (model(inputs) - targets).square().mean()
    model.train()
    return loss


def plain_epochs(run, model, optimizer, loader, after_epoch=lambda: None):
    for _ in run.epochs(EPOCHS):
        for batch in run.batches(loader):
            update(run, model, optimizer, batch)
        after_epoch()


# Loops over epochs


@exact
def shuffled_loader(run):
    plain_epochs(run, *tracked(run), shuffled())


@exact
def dataset_without_a_loader(run):
    model, optimizer = tracked(run)
    for _ in run.epochs(EPOCHS):
        for batch in run.batches(rows(), 4):
            update(run, model, optimizer, batch)


@exact
def loader_made_anew_in_each_epoch(run):
    model, optimizer = tracked(run)
    for _ in run.epochs(EPOCHS):
        for batch in run.batches(DataLoader(rows(), 4, sampler=Reshuffled())):
            update(run, model, optimizer, batch)


@exact
def scheduler_by_epoch(run):
    model, optimizer = tracked(run)
    scheduler = StepLR(optimizer, 2, 0.3)
    run.track(scheduler=scheduler)
    plain_epochs(run, model, optimizer, shuffled(), scheduler.step)


@exact
def scheduler_on_a_plateau(run):
    model, optimizer = tracked(run)
    scheduler = ReduceLROnPlateau(optimizer, patience=1, threshold=0.9)
    run.track(scheduler=scheduler)
    plain_epochs(run, model, optimizer, shuffled(), lambda: scheduler.step(validate(model)))


@exact
def validation_with_a_loader_and_a_best_score(run):
    best = {"loss": 9.0, "epochs_since": 0}
    model, optimizer = tracked(run, best=best)
    for _ in run.epochs(EPOCHS):
        model.train()
        for batch in run.batches(shuffled()):
            update(run, model, optimizer, batch)
        model.eval()
        loss = sum((model(inputs) - targets).square().mean().item() for inputs, targets in shuffled(8, 9))
        best.update(epochs_since=0 if loss < best["loss"] else best["epochs_since"] + 1, loss=min(loss, best["loss"]))
        run.log(val_loss=loss)


@exact
def untracked_copy_for_evaluation(run):
    model, optimizer = tracked(run)
    twin = net()

    def evaluate():
        twin.load_state_dict(model.state_dict())
        run.log(val_loss=validate(twin))

    plain_epochs(run, model, optimizer, shuffled(), evaluate)


@exact
def accumulation_counted_by_the_step(run):
    model, optimizer = tracked(run)
    for _ in run.epochs(EPOCHS):
        for batch in run.batches(shuffled()):
            loss = loss_of(run, model, batch)
            loss.backward()
            if run.step % 2:
                optimizer.step(), optimizer.zero_grad()
            run.log(loss=loss)


@exact
def thawing_in_the_second_epoch(run):
    model, optimizer = tracked(run)
    for epoch in run.epochs(EPOCHS):
        model[0].requires_grad_(epoch > 0)
        for batch in run.batches(shuffled()):
            update(run, model, optimizer, batch)


@exact
def break_after_five_batches(run):
    model, optimizer = tracked(run)
    for _ in run.epochs(EPOCHS):
        for batch in run.batches(shuffled(40)):
            update(run, model, optimizer, batch)
            if run.step % 5 == 4:
                break


@exact
def tracked_average_of_the_weights(run):
    model, optimizer = tracked(run)
    average = AveragedModel(model)
    run.track(average=average)
    for _ in run.epochs(EPOCHS):
        for batch in run.batches(shuffled()):
            update(run, model, optimizer, batch)
            average.update_parameters(model)
        run.log(val_loss=validate(average))


@exact
def two_optimizers(run):
    first, second = net(), net()
    optimizers = [torch.optim.Adam(model.parameters(), 0.02) for model in (first, second)]
    run.track(first=first, second=second, of_first=optimizers[0], of_second=optimizers[1])
    for _ in run.epochs(EPOCHS):
        for inputs, targets in run.batches(shuffled()):
            update(run, first, optimizers[0], (inputs, targets))
            update(run, second, optimizers[1], (inputs, first(inputs).detach()))


@exact
def save_asked_for_in_a_step_and_after_an_epoch(run):
    model, optimizer = tracked(run)
    for _ in run.epochs(EPOCHS):
        for batch in run.batches(shuffled()):
            if run.step % 4 == 1:
                run.save()
            update(run, model, optimizer, batch)
        run.save()


@exact
def seconds_kept_in_a_tracked_dict(run):
    totals = {"seconds": 0.0}
    model, optimizer = tracked(run, totals=totals)
    for _ in run.epochs(EPOCHS):
        for batch in run.batches(shuffled()):
            update(run, model, optimizer, batch)
            totals["seconds"] = 0.0 if run.step + 1 == STEPS else random.SystemRandom().random()


@exact
def look_at_the_first_batch_to_build_the_model(run):
    batches = run.batches(DataLoader(rows(), 4, sampler=Reshuffled()))
    inputs, _ = next(iter(batches))
    model = nn.Linear(inputs.shape[1], 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    run.track(model=model, optimizer=optimizer)
    for _ in run.epochs(EPOCHS):
        for batch in batches:
            update(run, model, optimizer, batch)
        run.log(val_loss=model(inputs).mean())


@exact
def look_at_the_first_batch_with_a_break(run):
    model, optimizer = tracked(run)
    loader = shuffled()
    for inputs, _ in run.batches(loader):
        print(inputs.shape)
        break
    plain_epochs(run, model, optimizer, loader)


# Samplers


class Reshuffled:
    """It shuffles one list in place, so each epoch's order rests on the one before."""

    def __init__(self):
        self.indices = list(range(20))

    def __len__(self):
        return 20

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


class CountingPasses:
    def __init__(self):
        self.passes = 0

    def __len__(self):
        return 20

    def __iter__(self):
        yield from np.random.RandomState(self.passes).permutation(20).tolist()
        self.passes += 1


@exact
def sampler_that_shuffles_in_place(run):
    loader = DataLoader(rows(), 4, sampler=Reshuffled())
    plain_epochs(run, *tracked(run), loader)


@exact
def sampler_that_counts_its_passes_inside_a_batch_sampler(run):
    loader = DataLoader(rows(), batch_sampler=BatchSampler(CountingPasses(), 4, False))
    plain_epochs(run, *tracked(run), loader)


@exact
def sampler_whose_weights_follow_the_loss(run):
    model, optimizer = tracked(run)
    sampler = WeightedRandomSampler(torch.ones(20), 20)
    loader = DataLoader(rows(), 4, sampler=sampler)
    for _ in run.epochs(EPOCHS):
        for batch in run.batches(loader):
            sampler.weights[run.step] += 9 * update(run, model, optimizer, batch)


# Several loaders


@exact
def second_loader_zipped(run):
    model, optimizer = tracked(run)
    labelled, unlabelled = shuffled(), shuffled(28, seed=1)
    for _ in run.epochs(EPOCHS):
        for batches in zip(run.batches(labelled), run.batches(unlabelled, name="unlabelled"), strict=False):
            update(run, model, optimizer, *batches)


@exact
def endless_second_loader_zipped_in_front(run):
    model, optimizer = tracked(run)
    extra = run.batches(shuffled(12, seed=1), name="extra", endless=True)
    for _ in run.epochs(EPOCHS):
        for batches in zip(extra, run.batches(shuffled()), strict=False):
            update(run, model, optimizer, *batches)


@exact
def second_loader_started_again_by_hand(run):
    model, optimizer = tracked(run)
    extra = run.batches(DataLoader(rows(seed=1), 7, sampler=Reshuffled()), name="extra")
    iterator = iter(extra)
    for _ in run.epochs(EPOCHS):
        for batch in run.batches(shuffled()):
            try:
                other = next(iterator)
            except StopIteration:
                iterator = iter(extra)
                other = next(iterator)
            update(run, model, optimizer, batch, other)


class Points(IterableDataset):
    def __iter__(self):
        return ((torch.randn(6), torch.randn(2)) for _ in range(14))


@exact
def endless_loader_and_endless_stream_in_a_while_loop(run):
    model, optimizer = tracked(run)
    first = iter(run.batches(shuffled(), endless=True))
    second = iter(run.batches(Points(), 4, name="points", endless=True))
    while run.step < STEPS:
        update(run, model, optimizer, next(first), next(second))
        run.end_step()


# Loops that end their own steps


@exact
def while_loop_with_a_test_after_it(run):
    model, optimizer = tracked(run)
    print("Starting at step", run.step)
    held_out = noise()
    while run.step < STEPS:
        update(run, model, optimizer, noise())
        run.end_step()
    model.eval()
    nn.init.zeros_(model[0].bias)
    run.log(test_loss=model(held_out[0]).mean())


@exact
def range_from_the_step(run):
    model, optimizer = tracked(run)
    scheduler = OneCycleLR(optimizer, 0.05, total_steps=STEPS + 1)
    run.track(scheduler=scheduler)
    for step in range(run.step + 1, STEPS + 1):
        update(run, model, optimizer, noise())
        scheduler.step()
        if step % 5 == 0:
            run.log(val_loss=validate(model))
        run.end_step()


@exact
def while_true_over_a_loader_with_two_batches_a_step(run):
    model, optimizer = tracked(run)
    loader = shuffled(40)
    while run.step < STEPS:
        batches = iter(run.batches(loader))
        for batch in batches:
            update(run, model, optimizer, batch, next(batches))
            run.end_step()


@exact
def validation_at_the_top_and_a_break(run):
    model, optimizer = tracked(run)
    while True:
        if run.step and run.step % 5 == 0:
            run.log(val_loss=validate(model))
        if run.step >= STEPS:
            break
        update(run, model, optimizer, noise())
        run.end_step()


@exact
def prefetched_batch_in_a_tracked_dict(run):
    ahead = {"batch": noise()}
    model, optimizer = tracked(run, ahead=ahead)
    while run.step < STEPS:
        batch, ahead["batch"] = ahead["batch"], noise()
        update(run, model, optimizer, batch)
        run.end_step()


@exact
def tracked_replay_buffer_and_generator(run):
    buffer, draw = collections.deque(maxlen=6), torch.Generator().manual_seed(1)
    model, optimizer = tracked(run, memory={"buffer": buffer}, draw=draw)
    while run.step < STEPS:
        buffer.append(noise())
        update(run, model, optimizer, buffer[torch.randint(len(buffer), (), generator=draw)])
        run.end_step()


@exact
def generator_seeded_again_in_each_step(run):
    model, optimizer = tracked(run)
    draw = torch.Generator()
    while run.step < STEPS:
        draw.manual_seed(run.step)
        update(run, model, optimizer, (torch.randn(4, 6, generator=draw), torch.zeros(4, 2)))
        run.end_step()


@exact
def tensor_learning_rate_set_by_hand(run):
    model, lr = net(), torch.tensor(0.1)
    optimizer = torch.optim.Adam(model.parameters(), lr)
    run.track(model=model, optimizer=optimizer)
    while run.step < STEPS:
        lr.fill_(0.1 / (1 + run.step))
        update(run, model, optimizer, noise())
        run.end_step()


class Walk:
    """An environment with a generator of its own, and no state_dict."""

    def __init__(self):
        self.draw, self.place = np.random.default_rng(0), np.zeros((4, 6), "f")

    def step(self):
        self.place += self.draw.normal(size=(4, 6)).astype("f") / 4
        return torch.tensor(self.place), torch.ones(4, 2)


@exact
def opaque_environment(run):
    walk = Walk()
    model, optimizer = tracked(run, walk=harness.Opaque(walk))
    while run.step < STEPS:
        update(run, model, optimizer, walk.step())
        run.end_step()


@exact
def list_of_batches_made_above_the_loop(run):
    model, optimizer = tracked(run)
    batches = list(run.batches(shuffled()))
    while run.step < STEPS:
        update(run, model, optimizer, batches[run.step % 5])
        run.end_step()


# Loops that keep state where no checkpoint has it


@flagged("train/loss is")
def prefetched_batch_in_a_variable(run):
    model, optimizer = tracked(run)
    ahead = noise()
    run.begin()
    while run.step < STEPS:
        batch, ahead = ahead, noise()
        update(run, model, optimizer, batch)
        run.end_step()


@flagged("train/loss is")
def untracked_replay_buffer(run):
    model, optimizer = tracked(run)
    buffer = collections.deque(maxlen=6)
    while run.step < STEPS:
        buffer.append(noise())
        update(run, model, optimizer, *buffer)
        run.end_step()


@flagged("train/loss is")
def second_loader_outside_the_run(run):
    model, optimizer = tracked(run)
    for _ in run.epochs(EPOCHS):
        for batches in zip(run.batches(shuffled()), shuffled(seed=1), strict=False):
            update(run, model, optimizer, *batches)


@flagged("give it a name")
def second_loader_without_a_name(run):
    model, optimizer = tracked(run)
    for _ in run.epochs(EPOCHS):
        for batches in zip(run.batches(shuffled()), run.batches(shuffled(seed=1)), strict=False):
            update(run, model, optimizer, *batches)


@flagged("scheduler changes in training")
def untracked_scheduler_by_epoch(run):
    model, optimizer = tracked(run)
    scheduler = LambdaLR(optimizer, lambda epoch: 0.5 ** max(0, epoch - 2))
    plain_epochs(run, model, optimizer, shuffled(), scheduler.step)


@flagged("optimizer changes in training")
def untracked_optimizer(run):
    model = net()
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    run.track(model=model)
    plain_epochs(run, model, optimizer, shuffled())


@flagged("optimizer was replaced", "train/loss is", "the state of", "the model is not")
def optimizer_replaced_in_the_second_epoch(run):
    model, optimizer = tracked(run)
    for epoch in run.epochs(EPOCHS):
        if epoch == 1:
            optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for batch in run.batches(shuffled()):
            update(run, model, optimizer, batch)


@flagged("ema changes in training")
def untracked_average_of_the_weights(run):
    model, optimizer = tracked(run)
    ema = copy.deepcopy(model)
    for _ in run.epochs(EPOCHS):
        for batch in run.batches(shuffled()):
            update(run, model, optimizer, batch)
            for average, weight in zip(ema.parameters(), model.parameters(), strict=True):
                average.data.lerp_(weight.data, 0.1)
        run.log(val_loss=validate(ema))


@flagged("draw changes in training")
def untracked_generator_that_is_seldom_used(run):
    model, optimizer = tracked(run)
    draw = np.random.default_rng(0)
    while run.step < STEPS:
        inputs, targets = noise()
        update(run, model, optimizer, (inputs + (draw.normal() if run.step % 6 == 5 else 0), targets))
        run.end_step()


@flagged("train/loss is", "train/lr is", "the state of", "the model is not")
def counter_in_a_variable(run):
    model, optimizer = tracked(run)
    count = 0
    for _ in run.epochs(EPOCHS):
        for batch in run.batches(shuffled()):
            count += 1
            optimizer.param_groups[0]["lr"] = 0.1 / count
            update(run, model, optimizer, batch)


@flagged("the state of model", "the model is not")
def samples_drawn_by_an_enumerate_counter(run):
    model, optimizer = tracked(run)
    for _ in run.epochs(EPOCHS):
        for index, batch in enumerate(run.batches(shuffled())):
            update(run, model, optimizer, batch)
            if index % 100 == 0:
                model(torch.randn(4, 6))


@flagged("caches its batches", "train/loss is")
def batches_cycled(run):
    model, optimizer = tracked(run)
    batches = itertools.cycle(run.batches(shuffled(40)))
    while run.step < STEPS:
        update(run, model, optimizer, next(batches))
        run.end_step()


@flagged("train/loss is")
def hidden_state_of_a_recurrent_net(run):
    model, optimizer = tracked(run)
    hidden = torch.zeros(4, 2)
    for _ in run.epochs(EPOCHS):
        for inputs, targets in run.batches(shuffled()):
            update(run, model, optimizer, (inputs, targets + hidden))
            hidden = 0.5 * hidden + targets


if __name__ == "__main__":
    name, folder = sys.argv[1:]
    with harness.Run(folder, every_steps=int(os.environ.get("EVERY", 100)), progress=False, tensorboard=False) as run:
        (EXACT.get(name) or FLAGGED[name][0])(run)
