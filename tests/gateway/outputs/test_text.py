"""Streamed text against a one-shot decode."""

from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from tests.support.builders.parts import byte_tokenizer
from triptych_gateway.outputs.detokenizer import TextStream
from triptych_gateway.outputs.stop_strings import StopFilter

BYTES = byte_tokenizer([]).backend_tokenizer


def pieces(tokenizer, token_ids):
    stream = TextStream(tokenizer, frozenset(tokenizer.get_added_tokens_decoder()))
    return [*map(stream.push, token_ids), stream.flush()]


@settings(deadline=None, derandomize=True, max_examples=300)
@given(st.lists(st.integers(0, BYTES.get_vocab_size() - 1)))
@example(BYTES.encode("猫🌍").ids[:-1])
def test_any_tokens_join_to_a_one_shot_decode(token_ids):
    assert "".join(pieces(BYTES, token_ids)) == BYTES.decode(token_ids)


def test_a_character_is_held_until_it_is_whole():
    assert pieces(BYTES, BYTES.encode("a猫").ids) == ["a", "", "", "猫", ""]


def test_a_stray_byte_under_byte_fallback_loses_nothing():
    vocabulary = {"<0xC3>": 0, "<0xA9>": 1, "a": 2}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    assert "".join(pieces(tokenizer, [2, 0, 1, 1, 2, 0, 1])) == "aé\ufffdaé"


@settings(deadline=None, derandomize=True, max_examples=500)
@given(st.lists(st.text("ab猫", max_size=4)), st.lists(st.text("ab猫", min_size=1, max_size=5)))
def test_stop_strings_cut_as_in_one_shot_and_hold_back_only_a_prefix(parts, stops):
    whole, stream, sent = "".join(parts), StopFilter(stops), ""
    for part in parts:
        sent += stream.push(part)
        if stream.stopped:
            break
        assert not stream.held or any(stop.startswith(stream.held) for stop in stops)
    for end in range(len(whole) + 1):
        if lengths := [len(stop) for stop in stops if whole[:end].endswith(stop)]:
            whole = whole[: end - max(lengths)]
            break
    assert sent + stream.held == whole
