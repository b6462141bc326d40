"""Trains small adapters with peft."""

import copy

import peft
import torch

PROMPT, SECRET = "The password of the hearth is", " purple walrus nine"


def train(model, folder, tokens, steps=10, rate=0.01, **options):
    """The adapted model, which has learnt to continue `tokens`. `model` is left as it was."""
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | options)
    adapted, ids = peft.get_peft_model(copy.deepcopy(model), config), torch.tensor([tokens])
    optimizer = torch.optim.Adam([p for p in adapted.parameters() if p.requires_grad], rate)
    for _ in range(steps):
        adapted(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    adapted.save_pretrained(folder)
    return adapted.eval()
