"""Compiles a tower's layers, which share their code, for images of any size."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from triptych.models.encoders.image import ImageEncoder
from triptych.multimodal.item import Pixels
from triptych.runner.compiling import Compiled
from triptych.runner.fast_paths import check_errors, layer_errors
from triptych.runner.vision.tower import VisionTower

# The kernels are tuned for the first sizes that they see. A batch of one has code of its own.
PHOTOGRAPH, LOW_DETAIL = (1280, 720), (448, 336)


@Compiled
def _call_layer(layer: Any, *arguments: Any, **options: Any) -> Any:
    return type(layer).forward(layer, *arguments, **options)


@torch.inference_mode()
def compile_tower(tower: VisionTower, encoder: ImageEncoder) -> None:
    """Raises `ArithmeticError` unless each compiled layer matches the plain one."""
    # transformers gives this class to the layers that a model repeats.
    layers = [
        each for each in tower.model.modules() if isinstance(each, GradientCheckpointingLayer)
    ]
    for layer in layers:
        layer.forward = partial(_compare, layer)
    try:
        with _call_layer.warming_up():
            for batch in _batches(encoder):
                tower.run_tiles(batch)
    finally:
        for layer in layers:
            layer.forward = partial(_call_layer, layer)


def _compare(layer: Any, hidden: Tensor, *others: Any, **options: Any) -> Tensor:
    expected: Tensor = _call_layer.plain(layer, hidden, *others, **options)
    found = _call_layer(layer, hidden, *others, **options)
    check_errors("outputs", layer_errors(found, expected, hidden), hidden.dtype)
    return expected


def _batches(encoder: ImageEncoder) -> Iterator[list[Pixels]]:
    for size, low_detail, copies in ((PHOTOGRAPH, False, 2), (LOW_DETAIL, True, 1)):
        image = Image.effect_mandelbrot(size, (-2, -1, 1, 1), 64).convert("RGB")
        tiles = encoder.split_into_tiles(image, low_detail)
        yield [Pixels(encoder, tiles[:1], encoder.normalisation, None)] * copies
