"""An SGLang plugin for its LoRA layers, which pin host memory even where there is no GPU."""

from functools import partial

import torch


def register():
    torch.Tensor.pin_memory = lambda tensor: tensor
    for name in ("tensor", "zeros"):
        setattr(torch, name, partial(_unpinned, getattr(torch, name)))


def _unpinned(make, *arguments, pin_memory=False, **options):
    return make(*arguments, **options)
