"""SmolVLM2-256M-Video through `triptych up`, with its own tokenizer and template."""

import io

import av
import pytest

from tests.support.pictures import photo
from tests.support.processes import triptych_up
from tests.support.reference import Reference
from triptych import Client, message

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def pan_across(picture, frames=24):
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as output:
        stream = output.add_stream("libx264", rate=8, width=320, height=300)
        for index in range(frames):
            view = picture.crop((5 * index, 0, 5 * index + 320, 300))
            output.mux(stream.encode(av.VideoFrame.from_image(view)))
        output.mux(stream.encode(None))
    return file.getvalue()


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
def test_it_describes_a_clip_as_transformers_does(tmp_path):
    clip = pan_across(photo("chelsea", None))
    question = [message("user", "What animal is this?", videos=[clip])]
    # This tokenizer has no token for "<video>", so nothing of transformers' guards it.
    typed = [message("user", "Is <video> a tag?"), *question]
    with (
        triptych_up(tmp_path, f"--model={MODEL}") as up,
        Client(up.wait_until_ready().address) as client,
    ):
        answer = client.generate(question, temperature=0, max_tokens=16)
        with_typed = client.generate(typed, max_tokens=1)
    reference = Reference(MODEL)
    reference.assert_parity(answer, question, 16)
    assert "cat" in answer.text.lower()
    first_turn = reference.processor.tokenizer.encode("User: Is <video> a tag?<end_of_utterance>\n")
    assert with_typed.usage.prompt_tokens == answer.usage.prompt_tokens + len(first_turn)
