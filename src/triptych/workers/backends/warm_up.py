"""Runs the HF back end's steps and sampler once at start, so that no request is their first.

The self-test has run the model, but on other shapes than a lone request's, and it samples nothing.
"""

from itertools import cycle

import torch

from triptych.protocol.sampling_params import SamplingParams
from triptych.runner.batch import pack
from triptych.runner.block_tables import BlockTables
from triptych.runner.interface import Runner, RunnerInputs
from triptych.runner.plan import Chunk
from triptych.runner.sampling.sampler import sample
from triptych.runner.self_test import trial_sequence

PROMPT_TOKENS = 8
GREEDY = SamplingParams(max_tokens=1, seed=0, temperature=0)
EVERY_OPTION = SamplingParams(
    max_tokens=1,
    seed=0,
    temperature=0.7,
    top_p=0.9,
    top_k=20,
    min_p=0.01,
    repetition_penalty=1.1,
    presence_penalty=0.1,
    logit_bias={0: 1},
    logprobs=1,
)


@torch.inference_mode()
def warm_up_runner(runner: Runner, inputs: RunnerInputs) -> None:
    """Read a short prompt, and then one token more, as an answer would.

    It goes round the engine, so nothing is counted or cached. Like the self-test it overwrites the
    first KV blocks, so run it before any request.
    """
    layout, cache = inputs.layout, inputs.cache
    rows = cycle(range(len(cache)))  # in a very small pool they overlap, but no result is used
    sequence = trial_sequence([0] * (PROMPT_TOKENS + 1), inputs.family.position_axes, layout, rows)
    tables = BlockTables(layout, cache.device)
    steps = [(0, PROMPT_TOKENS, GREEDY), (PROMPT_TOKENS, PROMPT_TOKENS + 1, EVERY_OPTION)]
    for start, end, sampling in steps if inputs.task == "generate" else steps[:1]:
        sequence.transcript.sampling = sampling
        sample(runner(pack([Chunk(sequence, start, end)], tables)), [sequence.transcript])
