"""Answers that a format allows, drawn byte by byte with no model."""

import json
import random
from types import SimpleNamespace

import numpy as np
from llguidance import LLTokenizer

from triptych import v1 as pb
from triptych.settings import Limits
from triptych.structured_output.compiling import grammar_spec
from triptych.structured_output.grammar import Grammar
from triptych.structured_output.schema import read_schema
from triptych.structured_output.validation import AnswerValidator, load_answer

BYTES = LLTokenizer("byte")
MODEL = SimpleNamespace(eos_token_ids={BYTES.eos_token})
LIMITS = Limits()
CLOSERS = {*b'"]},', BYTES.eos_token}


def as_text(schema):
    return schema if isinstance(schema, str) else json.dumps(schema)


def spec_of(schema=None, limits=LIMITS, request_id="", **output):
    output = pb.OutputFormat(json_schema=None if schema is None else as_text(schema), **output)
    return grammar_spec(pb.Sampling(format=output), MODEL, limits, request_id)


def allowed_tokens(grammar):
    return np.flatnonzero(np.frombuffer(grammar.allowed(), np.uint8)).tolist()


def random_answers(schema, count):
    """Whatever closes a value is favoured, so that answers end."""
    spec, generator = spec_of(schema), random.Random(0)
    for grammar in [Grammar(BYTES, spec) for _ in range(count)]:
        tokens = []
        while BYTES.eos_token not in tokens[-1:]:
            allowed = allowed_tokens(grammar)
            closers = sorted(CLOSERS.intersection(allowed))
            closes = closers and generator.random() < 0.15
            tokens.append(generator.choice(closers if closes else allowed))
            grammar.consume(tokens[-1:])
        yield bytes(tokens[:-1]).decode()


def broken_keyword(schema, answer, limits=LIMITS):
    """What the check of a whole answer finds, if anything."""
    validator = AnswerValidator(read_schema(as_text(schema)), limits)
    error = validator.first_error(load_answer(answer))
    return error and error.validator
