"""Each service does its work once before it is healthy, and keeps nothing of it."""

from collections import Counter

import pytest

from tests.support.stack import WORKERS, assert_unused, running_stack
from triptych.runner.sampling import sampler
from triptych.runner.vision.tower import VisionTower
from triptych_gateway.inputs.prompt import PromptBuilder


@pytest.fixture
def finished(monkeypatch):
    """Counts the calls that return, of the tower, the sampler and the template."""
    counts = Counter()

    def count(owner, name):
        function = getattr(owner, name)

        def counted(*arguments):
            result = function(*arguments)
            counts[name] += 1
            return result

        monkeypatch.setattr(owner, name, counted)

    count(VisionTower, "_embed")
    count(sampler, "draw")
    count(PromptBuilder, "build")
    return counts


# A tower that reads an image whole, one that reads separate tiles, and one that interleaves them.
@pytest.mark.parametrize("family", ["qwen2_5_vl", "smolvlm", "llava_next"])
async def test_a_new_stack_is_warm_and_shows_no_trace_of_it(tiny, tmp_path, finished, family):
    async with running_stack(tiny(family), embedding_store=tmp_path) as stack:
        assert finished == {"_embed": 1, "draw": 4, "build": 2}  # a text, and an image
        for role in WORKERS:
            assert_unused(getattr(stack, role).describe().load)
        assert "triptych_requests_total{" not in (await stack.http.get("/metrics")).text
    assert list(tmp_path.glob("*.safetensors")) == []


async def test_limits_that_refuse_the_picture_do_not_stop_a_start(tiny, finished):
    async with running_stack(tiny("qwen2_5_vl"), max_images=0) as stack:
        assert finished == {"draw": 4, "build": 1}
        assert (
            len((await stack.client.generate("Hi", max_tokens=2, ignore_eos=True)).token_ids) == 2
        )
