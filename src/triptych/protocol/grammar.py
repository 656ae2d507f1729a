"""Keeps an answer within its format, by llguidance."""

import json
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from cachetools import cached
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from triptych.errors import InvalidRequest

# Where a format allows only one text, llguidance would tokenise that text and force the tokens.
# But the tokenizer turns a text like `</s>` into the control token, and may respell others.
NO_FORCING = '%llguidance {"no_forcing": true}\n'


def lark_source(rules: str) -> str:
    return json.dumps({"grammars": [{"lark_grammar": NO_FORCING + rules}]})


def json_source(schema: dict[str, Any]) -> str:
    grammars = [
        {"lark_grammar": NO_FORCING + "start: @schema"},
        {"name": "schema", "json_schema": schema},
    ]
    return json.dumps({"grammars": grammars}, default=float)


def new_matcher(vocabulary: LLTokenizer, source: str, max_states: int) -> LLMatcher:
    # llguidance's own JSON parser gets the last digit of many floats wrong.
    grammar = json.loads(source)
    # Its verbose errors quote the answer.
    limits = LLParserLimits(max_lexer_states=max_states, verbose_errors=False)
    return LLMatcher(vocabulary, grammar, log_level=0, limits=limits)


class GrammarSpec(NamedTuple):
    """A request's format as llguidance takes it, in plain data that can go to another process."""

    source: str
    max_states: int
    request_id: str


@dataclass(frozen=True)
class CompiledGrammar:
    """A matcher that has read no token, which each of a request's answers copies.

    The copies share one lexer, whose states are built as they are reached and are nearly all of a
    format's memory. So `max_states` bounds the request, however many answers it has. Requests
    share nothing, because a lexer that has passed its limit fails all of its matchers.
    """

    matcher: LLMatcher


@cached(WeakValueDictionary(), condition=threading.Condition())
def _compile(vocabulary: LLTokenizer, spec: GrammarSpec) -> CompiledGrammar:
    return CompiledGrammar(new_matcher(vocabulary, spec.source, spec.max_states))


class Grammar:
    """A compiled output format, and how far one answer has come in it.

    It is rebuilt on each worker from the answer so far. The first of a request's answers compiles
    the format, which can take seconds, so make it off the event loop.
    """

    def __init__(self, vocabulary: LLTokenizer, spec: GrammarSpec) -> None:
        compiled = _compile(vocabulary, spec)
        if error := compiled.matcher.get_error():
            raise InvalidRequest(f"the format cannot be compiled: {error[:500]}")
        self.spec = spec
        self._compiled: CompiledGrammar | None = compiled  # held, so that the next answer finds it
        self._matcher: LLMatcher | None = compiled.matcher.deep_copy()
        self._unread: list[int] = []
        self._why_closed = ""

    def consume(self, token_ids: Iterable[int]) -> None:
        """Note new tokens. `allowed` parses them later, so that the event loop never does."""
        self._unread += token_ids

    def allowed(self) -> bytes:
        """Return a byte for each token in the vocabulary: zero where it cannot come next."""
        if matcher := self._matcher:
            matcher.consume_tokens(self._unread)
            self._unread = []
            allowed = matcher.compute_logit_bias()
            if not matcher.is_error():  # or its mask would end the answer as if it were complete
                return allowed
            self.close(
                f"the format cannot be followed, within the request's {self.spec.max_states} lexer "
                f"states (--max-format-states): {matcher.get_error()[:500]}"
            )
            del matcher  # the error's traceback keeps this frame
        raise InvalidRequest(self._why_closed)

    def close(self, reason: str = "the answer's call has ended") -> None:
        """Let go of the lexer now.

        A failed call leaves reference cycles, and the collector, which cannot see the lexer's
        hundred megabytes, is in no hurry to clear them.
        """
        self._why_closed = reason
        self._compiled = self._matcher = None
