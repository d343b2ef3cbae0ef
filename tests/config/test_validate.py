import pytest

from harness import InputError
from harness.config.compose import Composer

REFUSED = {
    "trainer.epochs=0": "trainer.epochs must be a whole number from 1, not 0.",
    "trainer.epochs=2.5": "trainer.epochs must be a whole number from 1, not 2.5.",
    "trainer.max_steps=true": "trainer.max_steps must be a whole number from 1, or null, not true.",
    "trainer.ema=1": "trainer.ema must be a number above 0 and below 1, or null, not 1.",
    "trainer.clip_norm=inf": "trainer.clip_norm must be a number above 0, or null, not Infinity.",
    "trainer.compile=maybe": "trainer.compile must be true or false, not maybe.",
    "eval.mode=best": "eval.mode must be one of min, max, or null, not best.",
    "model.hidden=8": "must be a list in which each is a whole number from 1, not 8. Write it as 'model.hidden=[8]'.",
    "model.hidden=[8,true]": "model.hidden must be a list in which each is a whole number from 1, not [8,true].",
    "name=[a]": 'name must be text, not ["a"].',
    "run.sweep=3": "run.sweep must be a mapping, or null, not 3.",
    "log=3": "log is a section, not a value. Set its keys: progress, tensorboard",
    "+optimizer.beta=0.9": "optimizer.beta is not a setting. Did you mean optimizer.betas?",
    "+trainer.epoch=1": "trainer.epoch is not a setting. Did you mean trainer.epochs?",
    "+sead=1": "sead is not a setting. Did you mean seed?",
    "scheduler=custom scheduler._target_=a.B scheduler.interval=x": "interval must be one of step, epoch, not x.",
    "model=custom model._target_=null": "model._target_ must be text, not null.",
}


@pytest.mark.parametrize(("overrides", "message"), REFUSED.items(), ids=REFUSED)
def test_a_wrong_value_is_told_all_that_its_setting_allows(overrides, message):
    with pytest.raises(InputError) as caught:
        Composer().config(overrides.split())
    assert message in str(caught.value)


def test_values_take_their_settings_type(monkeypatch):
    monkeypatch.setenv("STEPS", "1e3")
    monkeypatch.setenv("SEED", str(2**63 + 1))
    overrides = "trainer.max_steps=${oc.env:STEPS} seed=${oc.env:SEED} trainer.epochs=2.0 optimizer.lr=1 name=2024"
    config = Composer().config([*overrides.split(), "trainer.compile='false'"])
    got = config.trainer.max_steps, config.seed, config.trainer.epochs, config.optimizer["lr"], config.name
    assert repr(got) == repr((1000, 2**63 + 1, 2, 1.0, "2024")) and config.trainer.compile is False


def test_the_arguments_of_the_users_code_pass_untouched():
    config = Composer().config(["model=custom", "model._target_=a.B", "+model.depth='3'", "+model.limit=inf"])
    assert config.model == {"_target_": "a.B", "depth": "3", "limit": float("inf")}
