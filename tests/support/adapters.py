"""Random PEFT adapters. The reference is peft's own model, with the adapter unmerged."""

import warnings
from types import SimpleNamespace

import peft
import torch
from safetensors.torch import load_file, save_file

from tests.support.reference import Reference

WEIGHTS = "adapter_model.safetensors"


def save_adapter(base, folder, kind=peft.LoraConfig, seed=0, stored=None, **options):
    """Save an adapter whose every weight has moved, as if by training. `stored` is its dtype."""
    torch.manual_seed(seed)
    config = kind(**{"target_modules": "all-linear"} | options)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about tied weights
        model = peft.get_peft_model(Reference(base).model, config)
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data += 0.1 * torch.randn_like(weight)
        model.save_pretrained(folder)
        (folder / "README.md").unlink()
        if stored:
            edit_weights(folder, lambda old: {key: old[key].to(stored) for key in old})
        reference = Reference(base)
        reference.model = peft.PeftModel.from_pretrained(reference.model, folder)
    return SimpleNamespace(folder=folder, reference=reference)


def save_language_adapter(base, folder, **options):
    """On the linear layers of the language model's own layers, as most fine-tunes are."""
    model = Reference(base).model
    inside = set(model.get_decoder().layers.modules())
    targets = [
        name
        for name, module in model.named_modules()
        if module in inside and type(module) is torch.nn.Linear and "router" not in name
    ]
    return save_adapter(base, folder, **{"target_modules": targets} | options)


def save_several(base, folder):
    """Of different ranks, scales and layers."""
    patterns = {"rank_pattern": {"q_proj": 3}, "alpha_pattern": {"up_proj": 3}, "use_rslora": True}
    kinds = {
        "plain": {"r": 4},
        "patterns": patterns,
        "values": {"target_modules": r".*\.layers\.1\.self_attn\.v_proj"},
    }
    return {
        name: save_language_adapter(base, folder / name, seed=seed, **options)
        for seed, (name, options) in enumerate(kinds.items(), 10)
    }


def lora_modules(adapters):
    return [f"{name}={each.folder}" for name, each in adapters.items()]


def edit_weights(folder, change):
    save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS)
