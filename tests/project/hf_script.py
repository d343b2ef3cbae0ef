"""A user's script around the Trainer of transformers: hf_script.py RUN [FEATURE...] [argument=JSON...].

FAULT=kill:step:5 sends SIGKILL during the fifth update, and FAULT=term:eval:8 SIGTERM in the evaluation after the
eighth. What the script has in hand after `train` goes to RUN.json.
"""

import hashlib
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import torch
import transformers
from torch import nn

import harness

RUN = sys.argv[1]
FEATURES = {word for word in sys.argv[2:] if "=" not in word}
OVERRIDES = {word.partition("=")[0]: json.loads(word.partition("=")[2]) for word in sys.argv[2:] if "=" in word}
RANK = int(os.environ.get("RANK", 0))
NOISE = 0 if "steady" in FEATURES else 0.3


class Points(torch.utils.data.Dataset):
    """Its 27 samples make seven batches of four, or four updates of two batches, of which the last is short."""

    def __init__(self, noise, count=27, shift=0):
        self.noise = noise
        self.count = count
        self.shift = shift

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        point = torch.arange(8).mul(index + 1).sin() + self.noise * (torch.randn(8) + random.random())
        return {"points": point, "labels": (index + self.shift * (index % 2)) % 3}


class ShuffledStream(torch.utils.data.IterableDataset):
    def __iter__(self):
        for index in torch.randperm(27).tolist():
            yield {**Points(NOISE)[index], "number": index}


class Classifier(nn.Module):
    _keys_to_ignore_on_save = None

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(NOISE), nn.Linear(16, 3))
        self.calls = 0

    def forward(self, points, labels, number=None):
        if number is not None and self.training:
            with open(f"{RUN}-seen-{RANK}", "a") as file:
                print(*number.tolist(), file=file)
        if "hidden" in FEATURES:
            self.calls += 1
            points = points * (1 + self.calls / 100)
        logits = self.layers(points).float()
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


class Faults(transformers.TrainerCallback):
    def strike(self, place, step):
        kind, _, where = os.environ.get("FAULT", "").partition(":")
        if where == f"{place}:{step}" and RANK == 0 and not Path(f"{RUN}-{kind}-{place}-{step}").exists():
            Path(f"{RUN}-{kind}-{place}-{step}").touch()
            os.kill(os.getpid(), signal.SIGKILL if kind == "kill" else signal.SIGTERM)

    def on_pre_optimizer_step(self, args, state, control, **_):
        self.strike("step", state.global_step + 1)

    def on_prediction_step(self, args, state, control, **_):
        self.strike("eval", state.global_step)


class Shrink(transformers.TrainerCallback):
    """It has state of its own, a timer, and an effect on the model at each epoch's start."""

    def on_train_begin(self, args, state, control, **_):
        self.epochs = 0
        self.logged = []

    def on_epoch_begin(self, args, state, control, model, **_):
        self.epochs += 1
        if "timer" in FEATURES:
            self.began = time.time()
        with torch.no_grad():
            next(parameter for parameter in model.parameters() if parameter.requires_grad).mul_(1 - 0.01 * self.epochs)

    def on_log(self, args, state, control, logs, **_):
        self.logged.append(state.global_step)


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def classification(arguments, callbacks):
    data = ShuffledStream() if "stream" in FEATURES else Points(NOISE)
    if "datasets" in FEATURES:
        import datasets

        rows = datasets.Dataset.from_dict({"index": list(range(27))}).to_iterable_dataset(num_shards=3)
        data = rows.shuffle(seed=1, buffer_size=5).map(lambda row: Points(NOISE)[row["index"]])
    return transformers.Trainer(
        Classifier(),
        transformers.TrainingArguments(**arguments),
        train_dataset=data,
        eval_dataset=Points(0, 10, shift=1),
        compute_metrics=accuracy,
        callbacks=callbacks,
    )


def fine_tuning(arguments, callbacks):
    import datasets
    import peft
    import tokenizers
    import trl

    words = ["pad", "end", *"abcdefgh"]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "pad"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="pad", eos_token="end")
    sizes = {"hidden_size": 64, "intermediate_size": 1536, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=10, attention_dropout=0.1, **sizes))
    texts = [" ".join(random.Random(index).choices(words[2:], k=3 + index % 5)) + " " for index in range(27)]
    return trl.SFTTrainer(
        model,
        trl.SFTConfig(**{"bf16": False, **arguments}),
        train_dataset=datasets.Dataset.from_dict({"text": texts}),
        eval_dataset=datasets.Dataset.from_dict({"text": texts[:4]}),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=2, lora_dropout=0.2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
        callbacks=callbacks,
    )


def main():
    transformers.set_seed(0)
    options = {name.removeprefix("run."): OVERRIDES.pop(name) for name in list(OVERRIDES) if name.startswith("run.")}
    arguments = {
        "output_dir": f"{RUN}-output",
        "use_cpu": True,
        "dataloader_pin_memory": False,
        "disable_tqdm": True,
        "num_train_epochs": 4,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.05,
        "max_grad_norm": 0.5,
        "warmup_steps": 2,
        "logging_steps": 5,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        **OVERRIDES,
    }
    shrink = Shrink()
    callbacks = [Faults(), shrink]
    if "patience" in FEATURES:
        callbacks.append(transformers.EarlyStoppingCallback(3))
    trainer = (fine_tuning if "sft" in FEATURES else classification)(arguments, callbacks)
    if "plain" not in FEATURES:
        harness.attach(trainer, RUN, **{"every_steps": 3, "progress": False, "tensorboard": False, **options})
    output = trainer.train()

    weights = b"".join(tensor.numpy().tobytes() for tensor in trainer.model.state_dict().values())
    timed = ("runtime", "per_second")
    best_folder = trainer.state.best_model_checkpoint
    result = {
        "weights": hashlib.sha256(weights).hexdigest(),
        "steps": output.global_step,
        "history": [{k: v for k, v in log.items() if not k.endswith(timed)} for log in trainer.state.log_history],
        "best": best_folder and [Path(best_folder).name, Path(best_folder).is_dir(), trainer.state.best_metric],
        "callback": [shrink.epochs, shrink.logged],
    }
    if RANK == 0:
        Path(f"{RUN}.json").write_text(json.dumps(result))


main()
