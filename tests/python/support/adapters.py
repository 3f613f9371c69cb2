"""Writes adapters with `peft`."""

import peft
import torch


def adapt(model, folder, **settings):
    """Gives `model` an adapter, and saves that."""
    defaults = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
    adapted = peft.get_peft_model(model, peft.LoraConfig(**defaults | settings))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    adapted.save_pretrained(folder)
    return adapted.eval()
