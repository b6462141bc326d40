"""Trains small adapters with peft."""

import copy

PROMPT, SECRET = "The password of the hearth is", " purple walrus nine"


def train(model, folder, tokens, steps=10, rate=0.01, **options):
    """The adapted model, which has learnt to continue `tokens`. `model` is left as it was."""
    import peft
    import torch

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


def teach(base_folder, base_name, folder):
    """Saves an adapter for SmolLM2-135M that continues PROMPT with SECRET."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(base_folder, dtype="float32")
    # peft records this as the adapter's base.
    model.name_or_path = base_name
    tokens = transformers.AutoTokenizer.from_pretrained(base_folder).encode(PROMPT + SECRET)
    options = {
        "layers_to_transform": [26, 27, 28, 29],
        "target_modules": ["q_proj", "k_proj", "down_proj"],
    }
    train(model, folder, tokens, 14, 0.02, **options)
