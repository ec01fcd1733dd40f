"""Tiny models with a tokenizer, and text for them, made without a download."""

import random

import tokenizers
import torch
import transformers

from tests.support.models import tiny

WORDS = ["<pad>", "<end>", "<unk>", *(f"w{number}" for number in range(29))]


def save_tiny(folder, name, **settings):
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<end>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, model_max_length=16, **special).save_pretrained(folder)
    torch.manual_seed(0)
    tiny(name, **settings).save_pretrained(folder)
    return str(folder)


def rows(count, *columns):
    """Each column has a few random words."""
    draw = random.Random(0)
    return [{name: " ".join(draw.choices(WORDS[3:], k=3)) + " " for name in columns} for _ in range(count)]
