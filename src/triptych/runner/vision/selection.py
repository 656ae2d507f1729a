"""Gives a tower each fast path that passes its check."""

from triptych.models.encoders.image import ImageEncoder
from triptych.runner.cpu.tower import use_native_layers
from triptych.runner.fast_paths import FastPaths
from triptych.runner.vision.compiled import compile_tower
from triptych.runner.vision.packed_attention import use_packed_attention
from triptych.runner.vision.tower import VisionTower


def speed_up_tower(tower: VisionTower, encoder: ImageEncoder, paths: FastPaths) -> None:
    is_on_gpu = next(tower.model.parameters()).is_cuda
    is_native = use_native_layers(tower.model, encoder.packs_images, paths)
    if encoder.packs_images and not is_native:
        use_packed_attention(tower.model, paths)
    if is_on_gpu:
        paths.attempt("compiled vision layers", lambda: compile_tower(tower, encoder))
