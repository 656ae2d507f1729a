"""transformers' own processor and `generate`: the other side of the parity rule."""

import hashlib
import io
import wave
from functools import cache

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoProcessor
from transformers.video_utils import default_sample_indices_fn, read_video_pyav

from tests.support.checkpoints import auto_class
from triptych import v1 as pb

NEAR_TIE = 0.01
_VIDEOS = {}


class Reference:
    def __init__(self, model):
        self.processor = AutoProcessor.from_pretrained(model)
        if video_processor := getattr(self.processor, "video_processor", None):
            video_processor.fetch_videos = _read_with_pyav
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        kind = auto_class(AutoConfig.from_pretrained(model))
        self.model = kind.from_pretrained(model, dtype=torch.float32)

    def inputs(self, messages, **processor_options):
        is_qwen2_5 = self.model.config.model_type == "qwen2_5_vl"
        if is_qwen2_5 and "num_frames" not in processor_options:
            processor_options.setdefault("fps", 2)  # as its makers' client does
        inputs = self._stock_inputs(messages, processor_options)
        files = [part for each in messages for part in each.parts if not part.HasField("text")]
        has_video = any(part.HasField("video") for part in files)
        if has_video and self.model.config.model_type == "smolvlm":
            # Its processor gives images and frames one name, and so keeps only the frames.
            alone = [
                self._stock_inputs([pb.Message(role=pb.ROLE_USER, parts=[part])], processor_options)
                for part in files
            ]
            for name in ("pixel_values", "pixel_attention_mask"):
                inputs[name] = torch.cat([each[name] for each in alone], dim=1)
        return inputs

    def _stock_inputs(self, messages, processor_options):
        conversation = [
            {
                "role": pb.Role.Name(message.role).removeprefix("ROLE_").lower(),
                "content": [_part(part) for part in message.parts],
            }
            for message in messages
        ]
        if self.tokenizer is self.processor:
            for turn in conversation:
                [turn["content"]] = [part["text"] for part in turn["content"]]
        return self.processor.apply_chat_template(
            conversation,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=dict(processor_options),
        )

    def generate(self, inputs, max_tokens, **options):
        """The greedy tokens, and at each step the gap between the two best logits."""
        output = self.model.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=max_tokens,
            output_scores=True,
            return_dict_in_generate=True,
            **options,
        )
        token_ids = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
        return token_ids, list(map(_gap, output.scores))

    @torch.inference_mode()
    def generate_along(self, token_ids, inputs, max_tokens, **options):
        """What `generate` returns, up to its first token that is not in `token_ids`.

        Until then their contexts are the same, so one forward pass can take all of the steps.
        `tests/models/test_reference.py` checks that for every family.
        """

        def decode(model, sequence, logits_processor, stopping_criteria, **unused):
            chosen, gaps = [], []
            for logits in self.logits_along(token_ids, inputs):
                scores = logits_processor(sequence, logits[None])
                sequence = torch.cat([sequence, scores.argmax(dim=1, keepdim=True)], dim=1)
                chosen.append(int(sequence[0, -1]))
                gaps.append(_gap(scores))
                if stopping_criteria(sequence, scores) or chosen != token_ids[: len(chosen)]:
                    break
            return chosen, gaps

        return self.model.generate(
            **inputs, do_sample=False, max_new_tokens=max_tokens, custom_generate=decode, **options
        )

    @torch.inference_mode()
    def logits_along(self, token_ids, inputs):
        """The logits after the prompt, and after each of `token_ids`."""
        for module in self.model.modules():
            if hasattr(module, "rope_deltas"):  # a prompt without images would keep the last one's
                module.rope_deltas = None
        # Apart from the prompt, since an answer may hold the token that stands for an image.
        prompt = self.model(**inputs, use_cache=True)
        answer = self.model(torch.tensor([token_ids]), past_key_values=prompt.past_key_values)
        return torch.cat([prompt.logits[0, -1:], answer.logits[0]])

    @torch.inference_mode()
    def embedding(self, messages):
        """The last token's state, normalised."""
        state = self.model.base_model(**self.inputs(messages)).last_hidden_state[0, -1]
        return (state / state.norm()).numpy()

    @torch.inference_mode()
    def prompt_logprobs(self, token_ids):
        """The log probabilities of every token, after each of these but the last."""
        return self.model(torch.tensor([token_ids])).logits[0, :-1].log_softmax(dim=1)

    def assert_parity(self, answer, messages, max_tokens, processor_options=None, **options):
        inputs = self.inputs(messages, **processor_options or {})
        assert answer.usage.prompt_tokens == inputs["input_ids"].shape[1]
        expected = self.generate_along(answer.token_ids, inputs, max_tokens, **options)
        assert_same_tokens(answer.token_ids, *expected)
        assert answer.text == self.tokenizer.decode(answer.token_ids, skip_special_tokens=True)

    def assert_logprobs(self, answer, messages, count, processor_options=None):
        inputs = self.inputs(messages, **processor_options or {})
        steps = self.logits_along(answer.token_ids, inputs)[:-1]
        for token, logits in zip(answer.tokens, steps, strict=True):
            expected = logits.log_softmax(dim=0)
            reported = [token.logprob, *token.top_logprobs]
            assert [each.id for each in reported] == [
                token.id,
                *expected.topk(count).indices.tolist(),
            ]
            assert all(abs(each.logprob - expected[each.id]) < 1e-3 for each in reported)


def assert_same_tokens(ours, theirs, gaps):
    for index, (our, their) in enumerate(zip(ours, theirs, strict=False)):
        if our != their:
            assert gaps[index] < NEAR_TIE, f"token {index} differs: {ours} != {theirs}"
            return
    assert len(ours) == len(theirs)


def _gap(scores):
    first, second = scores[0].topk(2).values
    return float(first - second)


def _part(part):
    if part.HasField("image"):
        return {"type": "image", "image": Image.open(io.BytesIO(part.image.data)).convert("RGB")}
    if part.HasField("video"):
        # A name, since the processor samples frames as it reads only if it is given a file.
        name = f"{hashlib.sha256(part.video.data).hexdigest()}.mp4"
        _VIDEOS[name] = part.video.data
        return {"type": "video", "video": name}
    if part.HasField("audio"):
        return {"type": "audio", "audio": _samples_of(part.audio.data)}
    return {"type": "text", "text": part.text}


def _read_with_pyav(names, sample_indices_fn=None):
    """transformers' PyAV reader, in place of its default, which needs torchcodec."""
    every_frame = default_sample_indices_fn
    videos = [
        read_video_pyav(io.BytesIO(_VIDEOS[name]), sample_indices_fn or every_frame)
        for name in names
    ]
    return list(zip(*videos, strict=True))


def _samples_of(wav):
    """A mono WAV file at the model's own rate, which needs no choice of resampler."""
    with wave.open(io.BytesIO(wav)) as file:
        assert (file.getframerate(), file.getnchannels()) == (16_000, 1)
        return np.frombuffer(file.readframes(file.getnframes()), np.int16) / np.float32(32768)


reference_for = cache(Reference)
