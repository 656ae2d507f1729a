"""The gateway's arithmetic, which needs no torch, equals that of the stock video processors."""

import json
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from transformers.video_utils import VideoMetadata

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.media.headers import FrameClock, VideoHeader
from triptych.models.checkpoint import Checkpoint

FAMILIES = ["smolvlm", "qwen2_5_vl", "qwen3_vl", "gemma4"]
WITHOUT_TORCH = """
import json, sys
sys.modules["torch"] = sys.modules["torchvision"] = None
from triptych import v1 as pb
from triptych.media.headers import VideoHeader
from triptych.models.checkpoint import Checkpoint
import triptych_gateway.inputs.preparer

families = [Checkpoint(folder).family for folder in sys.argv[1:]]
header = VideoHeader((96, 48), 25, 5.0, 5.0, ())
encoders = [each.encoder(pb.MODALITY_VIDEO) for each in families]
expansions = [each.expand(each.sample(header)) for each in encoders]
audio = families[-1].encoder(pb.MODALITY_AUDIO)
expansions.append(audio.expand(audio.count_rows(9000)))
json.dump([each.token_ids for each in expansions], sys.stdout)
"""


def header(frames, fps, size=(96, 48)):
    return VideoHeader(size, frames, fps, frames / fps, ())


def stock_processor(video_family, folder):
    return getattr(transformers, video_family.hf_name).from_pretrained(folder)


def with_video_settings(folder, copy, **settings):
    """A copy in the published layout, which keeps the video's settings in a file of their own."""
    shutil.copytree(folder, copy)
    config = json.loads((copy / "processor_config.json").read_text())
    own = config.pop("video_processor") | settings
    (copy / "video_preprocessor_config.json").write_text(json.dumps(own))
    (copy / "processor_config.json").write_text(json.dumps(config))
    return str(copy)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_defaults_are_the_stock_classes(tiny, family):
    video = Checkpoint(tiny(family)).family.encoder(pb.MODALITY_VIDEO)
    stock = getattr(transformers, video.hf_name)
    assert video.defaults == {name: getattr(stock, name) for name in video.defaults}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_frames_are_the_stock_processors(tiny, family):
    default = Checkpoint(tiny(family)).family.encoder(pb.MODALITY_VIDEO)
    stock, choose = stock_processor(default, tiny(family)), random.Random(0).choice
    for _ in range(400):
        frames = choose(range(40, choose([100, 1000, 100_000])))
        clip = header(frames, choose([1, 12.5, 24, 30000 / 1001, 60]))
        options = choose([{"num_frames": choose(range(2, 39))}, {"fps": choose([0.05, 0.3, 1])}])
        if family == "gemma4" and "fps" in options:
            continue  # which its stock processor ignores
        video_family = default.with_options(pb.ProcessorOptions(**options))
        video = video_family.sample(clip)
        metadata = VideoMetadata(frames, clip.fps, duration=clip.seconds)
        metadata.frames_indices = stock.sample_frames(metadata, **options).tolist()
        decoded = [index for group in video_family.groups(video) for index in group]
        assert decoded == [index for index in metadata.frames_indices if index < frames]
        if family == "qwen2_5_vl":
            seconds = video_family.expand(video).grid.seconds_per_temporal_patch
            assert seconds == np.float32(2 / metadata.sampled_fps)


@pytest.mark.parametrize("is_capped", [False, True])
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_groups_have_the_pixels_of_the_whole_video(tiny, tmp_path, family, is_capped):
    settings = {"cap_pixels_per_frame": is_capped, "max_video_tokens": 9, "do_sample_frames": False}
    folder = with_video_settings(tiny(family), tmp_path / "model", **settings)
    video_family = Checkpoint(folder).family.encoder(pb.MODALITY_VIDEO)
    images = Checkpoint(folder).family.images
    stock, generator = stock_processor(video_family, folder), np.random.default_rng(0)
    for _ in range(25):
        count, height, width = map(int, generator.integers([2, 5, 5], [12, 200, 200]))
        frames = generator.integers(256, size=(count, height, width, 3), dtype=np.uint8)
        video = video_family.sample(header(count, 2.0, (width, height)))
        groups = [
            video_family.preprocess(frames[list(group)], video)["pixel_values"]
            for group in video_family.groups(video)
        ]
        sampled = frames[[index for group in video_family.groups(video) for index in group]]
        whole = stock([sampled], return_tensors="pt", input_data_format="channels_last")
        assert groups[0].dtype == torch.uint8
        assert torch.equal(
            images.normalised(torch.cat(groups), video_family.normalisation),
            whole["pixel_values_videos"],
        )


def test_a_short_video_gives_gemma_every_frame(tiny):
    assert Checkpoint(tiny("gemma4")).family.encoder(pb.MODALITY_VIDEO).sample(
        header(3, 1.0)
    ).indices == (0, 1, 2)


def test_a_sound_has_as_many_rows_as_its_features(tiny):
    family = Checkpoint(tiny("gemma4")).family
    for samples in [
        161,
        320,
        321,
        800,
        801,
        1441,
        16_001,
        family.encoder(pb.MODALITY_AUDIO).most_samples,
    ]:
        features = family.encoder(pb.MODALITY_AUDIO).preprocess(np.ones(samples, np.float32))
        text = family.processor.replace_audio_token(features, 0)
        assert (
            family.encoder(pb.MODALITY_AUDIO).count_rows(samples)
            == text.count(family.processor.audio_token)
            > 0
        )


def test_a_gateway_without_torch_writes_the_same_prompts(tiny):
    folders = [tiny(family) for family in FAMILIES]
    found = json.loads(subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH, *folders]))
    families = [Checkpoint(folder).family for folder in folders]
    expansions = [
        each.encoder(pb.MODALITY_VIDEO).expand(
            each.encoder(pb.MODALITY_VIDEO).sample(header(25, 5.0))
        )
        for each in families
    ]
    assert found == [
        each.token_ids for each in [*expansions, families[-1].encoder(pb.MODALITY_AUDIO).expand(14)]
    ]


def test_settings_for_video_that_differ_give_other_keys(tiny, tmp_path):
    folders = [
        with_video_settings(tiny("qwen3_vl"), tmp_path / str(resample), resample=resample)
        for resample in (2, 3)
    ]
    one, other = map(Checkpoint, folders)
    assert one.config_digest == other.config_digest
    assert (
        one.family.encoder(pb.MODALITY_VIDEO).pixels_digest
        != other.family.encoder(pb.MODALITY_VIDEO).pixels_digest
    )


def test_a_video_processor_that_does_not_resize_is_refused(tiny, tmp_path):
    folder = with_video_settings(tiny("qwen3_vl"), tmp_path / "model", do_resize=False)
    with pytest.raises(InvalidRequest, match="need a Qwen3VLVideoProcessor with do_resize"):
        Checkpoint(folder).family.encoder(pb.MODALITY_VIDEO).sample(header(8, 2.0))


def test_at_a_varying_rate_a_frame_is_the_one_on_show_at_its_time():
    jittery = FrameClock(VideoHeader((8, 8), 4, 2, 2, (0, 0.45, 1.1, 1.5)))
    assert [jittery.frame_for(index) for index in range(4)] == [0, 1, 2, 3]
    paused = FrameClock(VideoHeader((8, 8), 5, 1, 5, (0, 0.1, 0.2, 2.9, 3.9)))
    indices = [round(second * paused.header.fps) for second in (0, 0.15, 1, 2, 3, 4)]
    assert list(map(paused.frame_for, indices)) == [0, 1, 2, 2, 3, 4]
