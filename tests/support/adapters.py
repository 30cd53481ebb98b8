"""LoRA adapters written by PEFT."""

import copy

import peft
import torch

from outlast import LoRARequest


def save_adapter(folder, base, seed=0, **settings):
    """Saves a random adapter. Returns its `LoRARequest` and the adapted model."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 5, "lora_alpha": 3, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(copy.deepcopy(base), config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.normal_(std=0.3)
        elif "lora_embedding" in name:
            parameter.normal_(std=0.2)
    model.save_pretrained(folder)
    return LoRARequest(f"adapter {seed}", seed + 1, str(folder)), model
