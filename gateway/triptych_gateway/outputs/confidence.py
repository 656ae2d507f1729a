"""The model's own probability of each value in a structured answer.

It is the product over the value's tokens, and the chance that the value ends where it does. Keys
and punctuation do not count: the grammar chose them, and the model may have wanted another layout.
"""

import math
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate

from triptych import v1 as pb
from triptych.structured_output.grammar import Grammar
from triptych_gateway.outputs.json_values import ValueSpan, value_spans

ALTERNATIVES = 8  # among which to find the model's other ways of ending a value


class FieldConfidence:
    """One answer's tokens with their probabilities, however many workers they came from."""

    def __init__(self, asked: pb.Sampling, new_grammar: Callable[[], Grammar]) -> None:
        self._asked = asked
        self._new_grammar = new_grammar
        self._tokens: list[pb.Token] = []

    def take(self, token: pb.Token) -> None:
        """Keeps a token's log probabilities, and leaves it only those that the caller asked for."""
        self._tokens.append(pb.Token.FromString(token.SerializeToString()))
        del token.top_logprobs[self._asked.logprobs :]
        if not self._asked.HasField("logprobs"):
            token.ClearField("logprob")

    def of(self, answer: str) -> dict[str, float]:
        """By JSON pointer, for the whole answer's text. It blocks while it compiles the format."""
        text, pieces = answer.encode(), [token.logprob.utf8 for token in self._tokens]
        opening = b"".join(pieces).rindex(text)  # reasoning may come first
        starts = list(accumulate(map(len, pieces), initial=-opening))
        is_json = self._asked.format.WhichOneof("kind") in ("json_object", "json_schema")
        grammar, read, found = self._new_grammar(), 0, {}
        for span in value_spans(text) if is_json else [ValueSpan("", 0, len(text), b"")]:
            first, last = (bisect_right(starts, at) - 1 for at in (span.start, span.end))
            chance = math.exp(sum(token.logprob.logprob for token in self._tokens[first:last]))
            grammar.consume(token.id for token in self._tokens[read:last])
            read, kept = last, span.end - starts[last]
            is_in_value = kept and span.end > span.start
            if is_in_value or (span.closers and len(grammar.forced_bytes()) <= kept):
                chance *= _chance_of_ending(self._tokens[last], kept, span)
            found[span.pointer] = min(chance, 1)
        return found


def _chance_of_ending(token: pb.Token, kept: int, span: ValueSpan) -> float:
    """Of any token that has the same first `kept` bytes, and then ends the value."""
    own = token.logprob

    def ends_alike(piece: bytes) -> bool:
        after = piece[kept : kept + 1]
        return piece[:kept] == own.utf8[:kept] and bool(after) and after in span.closers

    others = [each for each in token.top_logprobs if each.id != own.id and ends_alike(each.utf8)]
    return sum(math.exp(each.logprob) for each in (own, *others))
