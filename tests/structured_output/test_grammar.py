"""What a request's answers share, and the text of an answer that has a format."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import llguidance.hf
import transformers
from tokenizers import Tokenizer, decoders, models

from tests.structured_output.random_answers import BYTES, spec_of
from triptych import v1 as pb
from triptych.settings import Limits
from triptych.structured_output import grammar
from triptych_gateway.outputs.answer import AnswerStream
from triptych_gateway.outputs.detokenizer import Detokenizer
from triptych_gateway.outputs.schema_check import AnswerChecks


def test_a_format_is_compiled_once_for_each_request(monkeypatch):
    compiles = []

    def counted(*arguments, **options):
        compiles.append(arguments)
        return llguidance.LLMatcher(*arguments, **options)

    def answer_of(request_id):
        return grammar.Grammar(BYTES, spec_of(json_object=True, request_id=request_id))

    monkeypatch.setattr(grammar, "LLMatcher", counted)
    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(answer_of, ["first", "second"] * 64))
    assert (len(answers), len(compiles)) == (128, 2)
    nameless = [answer_of(""), answer_of("")]
    assert (len(nameless), len(compiles)) == (2, 4)


async def test_the_text_keeps_a_leading_space_that_the_tokenizer_would_drop():
    pieces = ["</s>", "▁a", "<0xC3>", "<0xA9>"]
    vocabulary = {piece: at for at, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer = transformers.TokenizersBackend(tokenizer_object=backend, eos_token="</s>")
    checkpoint = SimpleNamespace(
        family=SimpleNamespace(processor=SimpleNamespace(tokenizer=tokenizer)),
        vocabulary=llguidance.hf.from_tokenizer(tokenizer),
    )

    async def text_with(sampling):
        sent = []
        detokenizer, checks = Detokenizer(checkpoint), AnswerChecks("", {}, Limits())
        text = detokenizer.exact_stream() if sampling.HasField("format") else detokenizer.stream()
        answer = AnswerStream(0, sampling, [], detokenizer, text, sent.append, checks)
        tokens = [pb.Token(id=token_id, index=at) for at, token_id in enumerate([1, 2, 3, 0])]
        tokens[-1].finish_reason = pb.FINISH_REASON_STOP
        answer.extend(tokens)
        await answer.end()
        return "".join(response.text for response in sent)

    assert await text_with(pb.Sampling()) == "aé"
    assert await text_with(pb.Sampling(format=pb.OutputFormat(regex=" aé"))) == " aé"
