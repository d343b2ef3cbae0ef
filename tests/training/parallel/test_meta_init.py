"""trainer.meta_init."""

import pytest
import safetensors.torch
import torch
from torch import nn

from harness.runtime.errors import InputError
from harness.runtime.ranks import Ranks
from harness.training.parallel import meta_init

import language
from language import LANGUAGE
from support import TINY, assert_equal_tensors, harness, refused, tiny, whole_tensors

FIRST_WEIGHTS = (*LANGUAGE, "trainer.meta_init=true", "trainer.ema=0.9", "trainer.stop_at=0", "checkpoint.overlap=0")


def initialised(construct, seed=0):
    model = meta_init.build(construct)
    meta_init.allocate(model, torch.device("cpu"))
    meta_init.initialise(model, meta_init.build(construct), model.state_dict().keys(), seed, Ranks())
    return model


def weights(run, entry="model/"):
    return {name.removeprefix(entry): each for name, each in whole_tensors(run).items() if name.startswith(entry)}


def test_weights_come_from_the_models_own_initialisers_and_ties_and_buffers_stay(capsys):
    blank = meta_init.build(language.Transformer)
    assert [name for name, parameter in blank.named_parameters() if not parameter.is_meta] == ["places"]
    model = initialised(language.Transformer)
    assert model.head.weight is model.tokens.weight and 0.015 < model.head.weight.std() < 0.025
    assert torch.equal(model.mask, language.Transformer().mask) and 0.05 < model.places.std() < 0.2
    first, second = model.blocks
    assert not first.self_attn.out_proj.bias.any() and first.norm1.weight.eq(1).all()  # attention resets its child
    assert not torch.equal(first.linear1.weight, second.linear1.weight)
    assert not torch.equal(first.linear1.weight, initialised(language.Transformer, 1).blocks[0].linear1.weight)
    assert all(parameter.requires_grad for parameter in model.parameters()) and not capsys.readouterr().err


def test_a_constructors_own_initialisation_is_not_dropped_in_silence(capsys):
    def construct():
        model = nn.Sequential(nn.Linear(2, 2))
        nn.init.zeros_(model[0].bias)
        return model

    initialised(construct)
    assert "writes to 0.bias, and trainer.meta_init does not repeat" in capsys.readouterr().err


class PerModule(nn.Sequential):
    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.ones_(module.weight), nn.init.ones_(module.bias)


class AllAtOnce(nn.Sequential):
    def _init_weights(self):
        nn.init.ones_(self[0].weight), nn.init.ones_(self[0].bias)


@pytest.mark.parametrize("base", [PerModule, AllAtOnce])
def test_code_that_is_moved_into_init_weights_runs_after_the_models_other_initialiser(base, capsys):
    class Advised(base):
        def init_weights(self):
            nn.init.zeros_(self[0].bias)

    (layer,) = initialised(lambda: Advised(nn.Linear(2, 2)))
    assert layer.weight.eq(1).all() and not layer.bias.any() and not capsys.readouterr().err


class Forgetful(nn.Linear):
    def reset_parameters(self):
        nn.init.ones_(self.weight)


class Secretive(nn.Linear):
    def state_dict(self, **options):
        return {"weight": super().state_dict(**options)["weight"]}


def loaded(assign):
    model = nn.Linear(1, 1, bias=False)
    model.load_state_dict({"weight": torch.ones(1, 1)}, assign=assign)
    return model


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: Forgetful(2, 2), "nothing initialises all of bias"),
        (lambda: Secretive(2, 2), "state_dict leaves out bias"),
        (lambda: loaded(assign=False), "brings weights of its own"),
        (lambda: loaded(assign=True), "brings weights of its own"),
        (lambda: nn.Embedding.from_pretrained(torch.ones(2, 2)), "brings weights of its own"),
        (lambda: nn.Linear(2, 2).to("cpu"), "needs its weights"),
        (lambda: nn.utils.spectral_norm(nn.Linear(2, 2)), "weight_u, weight_v would have no values"),
        (lambda: nn.LazyLinear(2), "cannot shape a LazyLinear"),
    ],
)
def test_what_cannot_be_built_without_weights_is_refused(construct, message):
    with pytest.raises(InputError, match=message):
        initialised(construct)
    assert not nn.Linear(1, 1).weight.is_meta


def test_it_is_for_the_users_own_models():
    assert "is for model=custom" in refused("train", "trainer.meta_init=true")


@pytest.mark.slow
def test_the_first_weights_are_the_same_in_one_process_and_on_three_ranks():
    tiny("one", *FIRST_WEIGHTS)
    tiny("three", *FIRST_WEIGHTS, "strategy=fsdp", ranks=3)
    assert_equal_tensors(weights("three"), weights("one"))
    assert_equal_tensors(weights("three", "ema/"), weights("one"))
    assert weights("one")["blocks.1.linear2.weight"].all()
    assert "trainer.meta_init is true in this run" in refused("train", "resume=one", "trainer.meta_init=false")


@pytest.mark.slow
@pytest.mark.long
def test_ranks_load_their_rows_from_safetensors_and_from_a_sharded_run():
    given = language.Transformer()
    safetensors.torch.save_model(given, "given.safetensors")
    tiny("new", *FIRST_WEIGHTS)
    tiny("file", *FIRST_WEIGHTS, "strategy=fsdp", "init_from=given.safetensors", "init_skip=[blocks.1]", ranks=2)
    skipped = {name: tensor for name, tensor in weights("new").items() if name.startswith("blocks.1.")}
    assert_equal_tensors(weights("file"), {**given.state_dict(), **skipped})
    harness("train", *TINY, *FIRST_WEIGHTS, "strategy=fsdp", "init_from=file", "run.dir=run", ranks=3)
    assert_equal_tensors(weights("run"), weights("file"))
    harness("eval", "run")


@pytest.mark.long
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_model_of_transformers_gets_the_weights_that_its_constructor_would_draw(family, capsys):
    import transformers

    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 64}
    config = transformers.AutoConfig.for_model(family, vocab_size=99, bos_token_id=0, eos_token_id=0, **sizes)
    usual = transformers.AutoModelForCausalLM.from_config(config)
    model = initialised(lambda: transformers.AutoModelForCausalLM.from_config(config))
    for (name, made), drawn in zip(model.named_parameters(), usual.parameters(), strict=True):
        assert made.std().item() == pytest.approx(drawn.std().item(), rel=0.15), name
        assert made.mean().item() == pytest.approx(drawn.mean().item(), abs=0.01), name
    assert_equal_tensors(dict(model.named_buffers()), dict(usual.named_buffers()))
    assert "trainer.meta_init" not in capsys.readouterr().err
