"""Train a small BERT with transformers. transformers_attached.py is transformers_plain.py made resumable."""

import torch
import transformers
from torch.utils.data import Dataset

import harness


class Digits(Dataset):
    """A row of digits has the label 1 if their sum is over 36. `shuffled` reorders it each time that it is read."""

    def __init__(self, count, shuffled=False):
        self.rows = torch.randint(10, (count, 8))
        self.shuffled = shuffled

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        return {"input_ids": row[torch.randperm(8)] if self.shuffled else row, "labels": int(row.sum() > 36)}


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(1) == prediction.label_ids).mean()}


transformers.set_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
config = transformers.BertConfig(vocab_size=10, max_position_embeddings=8, pad_token_id=None, **sizes)
args = transformers.TrainingArguments(
    "runs/transformers-output",
    num_train_epochs=8,
    per_device_train_batch_size=16,
    per_device_eval_batch_size=100,
    gradient_accumulation_steps=2,
    learning_rate=0.003,
    eval_strategy="epoch",
    save_strategy="epoch",
    save_total_limit=1,
    load_best_model_at_end=True,
    metric_for_best_model="accuracy",
    dataloader_pin_memory=False,
)
trainer = transformers.Trainer(
    transformers.BertForSequenceClassification(config),
    args,
    train_dataset=Digits(1600, shuffled=True),
    eval_dataset=Digits(500),
    compute_metrics=accuracy,
)
harness.attach(trainer, "runs/transformers", every_steps=10)
trainer.train()
print(f"best accuracy {trainer.state.best_metric:.3f}, in {trainer.state.best_model_checkpoint}")
