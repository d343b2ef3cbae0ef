"""Models and data for the tests of `export --format` and `eval --errors`, and raw files to train on."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image
from torch import nn

import mine

MARKUP = "<img src=x onerror=alert(1)>"
WORDS = ["[PAD]", "[UNK]", "red", "green", "blue", "is", "not", "<b>"]
SMALL = ("device=cpu", "optimizer=adamw", "optimizer.lr=0.02", "model.hidden=[8]", "trainer.epochs=2")


def write_pictures(root):
    """Write noisy pictures of three classes and of many sizes. One in val/cat is really a dog."""
    draw = np.random.default_rng(0)
    colours = {"cat": (200, 40, 40), "dog": (40, 200, 40), MARKUP: (40, 40, 200)}
    for split, count in {"train": 12, "val": 4}.items():
        for name, colour in colours.items():
            Path(root, split, name).mkdir(parents=True)
            for number in range(count):
                noise = draw.integers(-40, 40, (*draw.integers(13, 40, 2), 3))
                Image.fromarray((noise + colour).astype(np.uint8)).save(Path(root, split, name, f"{number}.png"))
    Image.new("RGB", (20, 30), colours["dog"]).save(Path(root, "val", "cat", f"{MARKUP}.png"))
    return "data=image_folder", f"data.root={root}", "data.size=8", "data.batch_size=6", *SMALL


def write_houses(path):
    """Write a table with decimal commas, a category and gaps, whose `price` follows from the other columns."""
    draw = np.random.default_rng(0)
    with open(path, "w", newline="") as file:
        writer = csv.writer(file, delimiter=";")
        writer.writerow(["area", "town", "price"])
        for number, area in enumerate(draw.uniform(30, 200, 60)):
            area_cell = "" if number % 17 == 0 else f"{area:.1f}".replace(".", ",")
            writer.writerow([area_cell, ["Köln", MARKUP][number % 2], round(3000 * area + 50000 * (number % 2))])
    return "data=csv", f"data.path={path}", "data.target=price", *SMALL


class Branching(mine.Net):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mine.Net()

    def forward(self, image, scale=1.0):
        logits = self.net(image) * scale
        return {"scores": logits, "best": logits.argmax(1)}


class OfTwoHeads:
    def loss(self, model, batch, objective):
        return {"loss": self.evaluate(model, batch)["loss"].mean()}

    def evaluate(self, model, batch):
        return {
            "loss": nn.functional.cross_entropy(model(image=batch[0], scale=2.0)["scores"], batch[1], reduction="none")
        }


def tokenizer():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(WORDS, range(8), strict=True)), "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", unk_token="[UNK]")


def sentences(count):
    draw = np.random.default_rng(count)
    encode = tokenizer()
    return [dict(encode(" ".join(draw.choice(WORDS[2:], 3 + number % 5)))) for number in range(count)]


def padding():
    import transformers

    return transformers.DataCollatorWithPadding(tokenizer())


def adapted(base):
    """Return a LoRA adapter on a tiny GPT-2, which the first call saves in the folder `base`."""
    import peft
    import transformers

    if not Path(base).exists():
        config = transformers.GPT2Config(vocab_size=len(WORDS), n_positions=32, n_embd=16, n_layer=1, n_head=2)
        transformers.GPT2LMHeadModel(config).save_pretrained(base)
    adapter = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), adapter)
