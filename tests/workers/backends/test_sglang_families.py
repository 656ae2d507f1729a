"""Every family that SGLang serves passes the contract's tests of answers, beside an HF stack."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from tests.gateway.api.test_completions import assert_scores_prompts
from tests.models.loading.quantised import as_published, quantise
from tests.models.test_adapters_by_request import assert_all_at_once
from tests.models.test_pooling import assert_close, assert_embeds
from tests.models.test_text_only import assert_answers
from tests.support.adapters import lora_modules, save_adapter, save_several
from tests.support.builders.qwen import QWEN_HYBRID_LAYERS
from tests.support.checkpoints import BUILDERS, VARIANTS, build
from tests.support.pictures import photo
from tests.support.pooling import TEXTS, save_embedder, save_reranker
from tests.support.reference import reference_for
from tests.support.stack import running_stack
from tests.workers.backends import test_contract as contract
from tests.workers.backends.test_sglang import worker
from triptych import Answer, message

pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(900)]

PICTURES = [photo("chelsea", (200, 90)), photo("rocket", (70, 180))]
CHUNKS = "--max-batch-tokens=32"  # so that their edges fall inside images
# On a CPU, SGLang saves recurrent states for its prefix cache only with these.
SAVING_STATES = ["--block-size=1", "--sglang-arg=disable_overlap_schedule=true"]
NO_PREFIX_CACHE = "--sglang-arg=disable_radix_cache=true"
REFUSED = ("gemma4_moe", "gemma4_unified", "deepseek_ocr2")
FAMILIES = [
    *(each for each in BUILDERS if each not in ("qwen2_5_vl", *REFUSED)),  # see test_contract
    "internvl_qwen2",
    "mistral3_mistral",
]
DRAFTS = [
    "--block-size=1",
    "--sglang-arg=speculative_algorithm=NGRAM",
    "--sglang-arg=speculative_num_draft_tokens=6",
]


def published(family, folder):
    """A tiny checkpoint with the habits of the published ones, which SGLang relies on."""

    def with_habits(family, usual=(BUILDERS | VARIANTS)[family]):
        processor, config = usual(family)
        if family == "qwen3_vl_moe":
            config.vision_config.deepstack_visual_indexes = [0, 1, 2]
        if config.text_config.model_type == "mistral":
            config.text_config.sliding_window = None
        return processor, config

    with pytest.MonkeyPatch.context() as patch:
        layer_types = ["linear_attention", "linear_attention", "full_attention"] * 2
        patch.setitem(QWEN_HYBRID_LAYERS, "layer_types", layer_types)
        patch.setitem(QWEN_HYBRID_LAYERS, "num_hidden_layers", len(layer_types))
        patch.setitem(VARIANTS, family, with_habits)
        return as_published(build(family, folder / "saved"), folder / "model")


@asynccontextmanager
async def split_stack(model, folder, *flags):
    with (
        worker("prefill", model, folder, CHUNKS, *flags) as prefill,
        worker("decode", model, folder, *flags) as decode,
    ):
        running = {"prefill": prefill.wait_until_ready(), "decode": decode.wait_until_ready()}
        async with running_stack(model, running=running, recovery_seconds=5) as stack:
            yield stack


class Contract:
    @pytest.fixture(scope="class")
    async def shared_stack(self, backend_stack):
        async with running_stack(backend_stack.model) as stack:
            yield stack

    test_parity = staticmethod(contract.test_parity)
    test_video_and_audio = staticmethod(contract.test_video_and_audio)
    test_two_images = staticmethod(contract.test_two_images_of_one_size_under_the_same_text)
    test_the_prefix_cache = staticmethod(contract.test_the_prefix_cache_its_salt_and_clearing_it)
    test_six_requests_at_once = staticmethod(contract.test_six_requests_at_once)
    test_sampling = staticmethod(contract.test_sampling_and_stopping_mean_the_same)
    test_logprobs = staticmethod(contract.test_logprobs)
    test_an_embedding_file = staticmethod(contract.test_an_embedding_file)
    test_resuming = staticmethod(
        contract.test_the_stages_carry_on_an_answer_that_holds_the_image_token
    )
    test_a_cancel = staticmethod(contract.test_a_cancel_stops_decode)


@pytest.mark.parametrize("family", FAMILIES, scope="class")
class TestContract(Contract):
    @pytest.fixture(scope="class")
    async def backend_stack(self, family, tmp_path_factory):
        folder = tmp_path_factory.mktemp(family)
        flags = SAVING_STATES if family.startswith("qwen3_5") else []
        async with split_stack(published(family, folder), folder, *flags) as stack:
            yield stack


class TestUnderSpeculation(Contract):
    @pytest.fixture(scope="class")
    async def backend_stack(self, tiny, tmp_path_factory):
        async with split_stack(
            tiny("qwen2_5_vl"), tmp_path_factory.mktemp("drafts"), *DRAFTS
        ) as stack:
            yield stack

    async def test_drafts_are_accepted_and_change_no_token(self, stack, shared_stack):
        options = {"seed": 5, "frequency_penalty": 0.1, "logprobs": 1, "max_tokens": 120}
        options |= {"regex": "(abcdefgh[xy])+", "min_tokens": 120}
        ours = [each async for each in stack.client.stream("Hi", **options)]
        expected = await shared_stack.client.generate("Hi", **options)
        assert Answer.join(ours).token_ids == expected.token_ids
        reference_for(stack.model).assert_logprobs(Answer.join(ours), [message("user", "Hi")], 1)
        steps = stack.decode.describe().load.batches
        await stack.client.generate("Hi", **options)
        await stack.assert_nothing_held()
        assert 0 < stack.decode.describe().load.batches - steps < 80


async def check_parity(stack, reference, tokens=24):
    async def check(count):
        messages = [message("user", "What is this?", PICTURES[:count])]
        answer = await stack.client.generate(messages, temperature=0, max_tokens=tokens, logprobs=2)
        reference.assert_parity(answer, messages, tokens)
        reference.assert_logprobs(answer, messages, 2)

    await asyncio.gather(*map(check, range(3)))


@asynccontextmanager
async def one_worker(model, folder, *flags):
    with worker("worker", model, folder, "--stages=pd", *flags) as both:
        running = {"worker": both.wait_until_ready()}
        async with running_stack(model, running=running, topology="e+pd") as stack:
            yield stack


async def test_two_ranks_hand_off_to_two(tmp_path, monkeypatch):
    """SGLang reslices the KV between unequal numbers of ranks only on GPUs."""
    monkeypatch.setenv("SGLANG_CPU_OMP_THREADS_BIND", "0|0")  # a core for each rank
    model = published("qwen3_5_moe", tmp_path)
    async with split_stack(model, tmp_path, NO_PREFIX_CACHE, "--sglang-arg=tp_size=2") as stack:
        await check_parity(stack, reference_for(model))
        # Each rank samples for itself, and one that drew another token would spoil the logits.
        messages = [message("user", "What is this?", PICTURES[:1])]
        drawn = await stack.client.generate(messages, temperature=1, max_tokens=16, logprobs=2)
        reference_for(model).assert_logprobs(drawn, messages, 2)
        await stack.assert_nothing_held()


async def test_an_fp8_checkpoint(tiny, tmp_path):
    model = str(quantise(tiny("qwen3_vl"), tmp_path, "fp8").folder)
    async with one_worker(model, tmp_path) as stack:
        await check_parity(stack, reference_for(model))


@pytest.mark.parametrize("family", ["qwen2_5_vl", "smolvlm"])
async def test_an_adapter(tiny, tmp_path, family):
    adapter = save_adapter(tiny(family), tmp_path / "adapter", use_dora=family == "smolvlm")
    async with one_worker(str(adapter.folder), tmp_path) as stack:
        await check_parity(stack, adapter.reference)


@pytest.mark.parametrize(
    "family", ["smolvlm", "qwen3_vl", "internvl", "internvl_qwen2", "mistral3", "mistral3_mistral"]
)
async def test_adapters_by_request(tmp_path, family):
    model = published(family, tmp_path)
    adapters = save_several(model, tmp_path)
    async with (
        one_worker(model, tmp_path, "--enable-lora") as stack,
        running_stack(
            model,
            running={"encoder": stack.encoder, "worker": stack.decode},
            topology="e+pd",
            lora_modules=lora_modules(adapters),
        ) as front,
    ):
        await assert_all_at_once(front, adapters)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
async def test_a_model_without_a_tower(tiny, tmp_path, family):
    with worker("worker", tiny(family), tmp_path, "--stages=pd", CHUNKS) as both:
        running = {"worker": both.wait_until_ready()}
        async with running_stack(tiny(family), running=running, topology="pd") as stack:
            await assert_answers(stack, reference_for(stack.model))
            await assert_scores_prompts(stack)


@asynccontextmanager
async def pooling_stack(model, folder, topology):
    with worker("prefill", model, folder, CHUNKS, "--runner=pooling") as prefill:
        options = {"running": {"prefill": prefill.wait_until_ready()}, "runner": "pooling"}
        async with running_stack(str(model), topology=topology, **options) as stack:
            yield stack
            await stack.assert_nothing_held()


async def test_embeddings_of_images(tmp_path):
    async with pooling_stack(published("qwen3_vl", tmp_path), tmp_path, "e+p") as stack:
        await assert_embeds(stack, reference_for(stack.model))


async def test_embeddings_of_text_by_a_model_without_a_head(tiny, tmp_path):
    theirs = save_embedder(tiny("qwen2"), tmp_path / "model", plain=True)
    async with pooling_stack(tmp_path / "model", tmp_path, "p") as stack:
        assert_close(await stack.client.embeddings(TEXTS), theirs.encode(TEXTS))


async def test_a_reranker(tiny, tmp_path):
    theirs = save_reranker(tiny("qwen3"), tmp_path / "model")
    async with pooling_stack(tmp_path / "model", tmp_path, "p") as stack:
        expected = theirs.predict([("Who?", each) for each in TEXTS])
        assert_close(await stack.client.score("Who?", TEXTS), expected)
