"""LoRA on distilgpt2, with the text of Python's built-in help topics."""

import pydoc_data.topics

import peft
import transformers

BASE = "distilbert/distilgpt2"


def model(rank, dropout):
    base = transformers.AutoModelForCausalLM.from_pretrained(BASE)
    adapter = peft.LoraConfig(r=rank, lora_dropout=dropout, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(base, adapter)


def paragraphs(start, stop, tokens):
    text = "\n\n".join(pydoc_data.topics.topics.values())
    chosen = [one for one in dict.fromkeys(text.split("\n\n")) if len(one) > 80][start:stop]
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    return [dict(tokenizer(" ".join(one.split()), truncation=True, max_length=tokens)) for one in chosen]


def padding():
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    tokenizer.pad_token = tokenizer.eos_token
    return transformers.DataCollatorWithPadding(tokenizer)
