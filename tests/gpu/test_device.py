"""What only a real GPU can show. `make test-gpu` runs this."""

import pytest
import torch

from tests.support.runners import DEVICE, MIXED, runner_inputs, steps, transcript
from triptych.runner.fast_paths import FastPaths
from triptych.runner.gpu.graphs import GraphRecorder
from triptych.runner.sampling.sampler import draw, sample
from triptych.runner.selection import choose_runner


def test_there_is_a_gpu():
    assert torch.empty(1, device=DEVICE).is_cuda


@pytest.mark.parametrize("family", ["llava_next", "qwen3_vl"])
@torch.inference_mode()
def test_a_step_and_its_sampling_never_wait_for_the_device(tiny, family):
    inputs = runner_inputs(tiny(family), dtype=torch.bfloat16)
    runner, batches = choose_runner(inputs, FastPaths(enabled=True), 8, 512), steps(inputs, MIXED)
    options = {"top_k": 9, "top_p": 0.9, "repetition_penalty": 1.1, "logprobs": 2}
    torch.cuda.set_sync_debug_mode("error")
    try:
        for batch in batches:
            logits = runner(batch)
            drawn = draw(logits, [transcript(4, **options) for _ in range(len(logits))])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert min(drawn.token_ids.tolist()) >= 0


def test_a_seeded_draw_does_not_depend_on_the_batch():
    logits = torch.randn(40, 5000, device=DEVICE)
    transcripts = [transcript(1, seed=seed, top_p=0.9) for seed in range(40)]
    alone = [sample(logits[at, None].clone(), [each])[0] for at, each in enumerate(transcripts)]
    assert sample(logits, transcripts) == alone


def test_a_failed_capture_leaves_the_thread_on_its_stream():
    stream, value = torch.cuda.current_stream(), torch.ones(1, device=DEVICE)
    with pytest.raises(RuntimeError):
        GraphRecorder()(value.item)  # a wait, which no graph can hold
    assert torch.cuda.current_stream() == stream
    assert (value + 1).item() == 2
