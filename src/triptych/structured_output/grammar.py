"""Keeps an answer within its format, by llguidance."""

import json
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary

import numpy as np
from cachetools import cached
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray

from triptych.errors import InvalidRequest

# Where a format allows only one text, llguidance would tokenise that text and force the tokens.
# But the tokenizer turns a text like `</s>` into the control token, and may respell others.
NO_FORCING = '%llguidance {"no_forcing": true}\n'


def lark_source(rules: str, schemas: Mapping[str, Any] | None = None) -> str:
    """`rules` may refer to each of `schemas` as @name."""
    named = [{"name": name, "json_schema": schema} for name, schema in (schemas or {}).items()]
    return json.dumps({"grammars": [{"lark_grammar": NO_FORCING + rules}, *named]}, default=float)


def json_source(schema: dict[str, Any]) -> str:
    return lark_source("start: @schema", {"schema": schema})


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
        self.vocabulary_size = vocabulary.vocab_size
        self._compiled: CompiledGrammar | None = compiled  # held, so that the next answer finds it
        self._matcher: LLMatcher | None = compiled.matcher.deep_copy()
        self._unread: list[int] = []
        self._why_closed = ""

    def consume(self, token_ids: Iterable[int]) -> None:
        """Note new tokens. They are parsed later, so that the event loop never does."""
        self._unread += token_ids

    def allowed(self) -> bytes:
        """Return a byte for each token in the vocabulary: zero where it cannot come next."""
        [bitmask], [error] = allowed_bitmasks([self])
        if error:
            raise error
        bits = np.unpackbits(bitmask.view(np.uint8), count=self.vocabulary_size, bitorder="little")
        return bits.tobytes()

    def forced_bytes(self) -> bytes:
        """What must come next, whichever tokens spell it."""
        matcher = self.caught_up_matcher()
        return matcher.compute_ff_bytes() if matcher else b""

    def caught_up_matcher(self) -> LLMatcher | None:
        """The matcher, once it has read every token, or None if the grammar is closed."""
        if matcher := self._matcher:
            matcher.consume_tokens(self._unread)
            self._unread = []
        return matcher

    def error(self) -> InvalidRequest | None:
        """Why the answer cannot go on. A failed matcher's mask would end it as if complete."""
        matcher = self._matcher
        if matcher and matcher.is_error():
            self.close(
                f"the format cannot be followed, within the request's {self.spec.max_states} lexer "
                f"states (--max-format-states): {matcher.get_error()[:500]}"
            )
        return InvalidRequest(self._why_closed) if self._why_closed else None

    def close(self, reason: str = "the answer's call has ended") -> None:
        """Let go of the lexer now.

        A failed call leaves reference cycles, and the collector, which cannot see the lexer's
        hundred megabytes, is in no hurry to clear them.
        """
        self._why_closed = reason
        self._compiled = self._matcher = None


_mask_threads = cache(LLExecutor)


def allowed_bitmasks(
    grammars: list[Grammar],
) -> tuple[NDArray[np.int32], list[InvalidRequest | None]]:
    """Work out, on several threads, a bit for each token that may come next in each grammar.

    Also returns each grammar's error, if it has one. Its bits then mean nothing.
    """
    bitmasks = allocate_token_bitmask(len(grammars), grammars[0].vocabulary_size)
    matchers = [
        (matcher, index)
        for index, grammar in enumerate(grammars)
        if (matcher := grammar.caught_up_matcher())
    ]
    if matchers:
        fill_next_token_bitmask_par(_mask_threads(), matchers, bitmasks)
    return bitmasks, [grammar.error() for grammar in grammars]


class ServedModel(Protocol):
    """The facts of a `Checkpoint` that this package needs, since it lies below `models`."""

    vocabulary_size: int
    sampling_defaults: dict[str, Any]

    @property
    def eos_token_ids(self) -> frozenset[int]:
        """The tokens that end an answer."""

    @property
    def vocabulary(self) -> LLTokenizer:
        """The bytes of every token, as llguidance reads them."""
