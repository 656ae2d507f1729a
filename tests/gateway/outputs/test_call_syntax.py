"""Calls as models really write them: what is read, and what a schema lets a model write."""

import json
import random
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, Literal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field

from tests.support.builders.scripted import call_text, scripted_checkpoint
from triptych import message, tool
from triptych import v1 as pb
from triptych.models.checkpoint import Checkpoint
from triptych.settings import FrontSettings
from triptych.structured_output.compiling import grammar_spec
from triptych.structured_output.grammar import Grammar
from triptych_gateway.inputs.answer_plan import plan_answers
from triptych_gateway.inputs.template import ChatTemplate
from triptych_gateway.inputs.tools import Toolbox
from triptych_gateway.outputs.answer_parser import AnswerParser, Section
from triptych_gateway.outputs.detokenizer import Detokenizer
from triptych_gateway.request.generation import GenerationRequest

FORMATS = ["json", "xml", "gemma", "mistral"]
TYPED = {
    "properties": {
        "a": {"type": "string"},
        "b": {"type": "string"},
        "x": {"type": "float"},
        "n": {"type": "Int"},
        "odd": {"type": "Path", "properties": 3, "anyOf": 4},
    }
}


class Model:
    def __init__(self, folder, call_format):
        self.format = call_format
        self.checkpoint = Checkpoint(folder)
        self.template = ChatTemplate(self.checkpoint, None)
        self.tokenizer = self.checkpoint.family.processor.tokenizer

    def plan(self, schema, strict, section=Section.TEXT):
        request = GenerationRequest(
            [message("user", "Hi")],
            pb.Sampling(),
            tools=[tool("f", parameters=schema)],
            tool_choice=pb.ToolChoice(function="f") if strict else pb.ToolChoice(),
        )
        return plan_answers(request, Toolbox.read(request, FrontSettings()), self.template, section)

    def grammar(self, schema):
        spec = grammar_spec(self.plan(schema, True)[0], self.checkpoint, FrontSettings())
        return lambda: Grammar(self.checkpoint.vocabulary, spec)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def read(self, said, schema=TYPED, section=Section.TEXT, ends_turn=True):
        detokenizer = Detokenizer(self.checkpoint)
        plan = self.plan(schema, False, section)[1]
        parser = AnswerParser(plan, detokenizer, detokenizer.stream, lambda: None)
        text = "".join(map(parser.push, self.encode(said) if isinstance(said, str) else said))
        if ends_turn:
            parser.end_turn()
        text += parser.flush()
        return parser.reasoning.take(), text, [json.loads(each.arguments) for each in parser.calls]


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("syntax")
    return {each: Model(scripted_checkpoint(tiny, folder, each), each) for each in FORMATS}


def xml(parameters):
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


def gemma(members):
    return "<|tool_call>call:f{" + members.replace("'", '<|"|>') + "}<tool_call|>"


@pytest.mark.parametrize(
    ("call_format", "said", "arguments"),
    [
        ("xml", xml("<parameter=a>\n1\n<parameter=b>\n2\n</parameter>\n"), {"a": "1", "b": "2"}),
        ("xml", xml("<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n"), {"a": "1", "b": "2"}),
        ("xml", xml("<parameter=a>1</parameter><parameter=b></parameter>"), {"a": "1", "b": ""}),
        ("xml", xml("<parameter=a>\n\n</parameter>\n"), {"a": ""}),
        ("xml", xml("<parameter=a>\n1\n<parameter=z>\n</parameter>\n"), {"a": "1\n<parameter=z>"}),
        ("xml", xml("<parameter=a>\n</parameter> x\n</parameter>\n"), {"a": "</parameter> x"}),
        ("xml", xml("<parameter=x>\n1.5\n</parameter>\n<parameter=n>\n2\n"), {"x": 1.5, "n": 2}),
        (
            "xml",
            xml("<parameter=x>\nNaN\n</parameter>\n<parameter=odd>\n2\n"),
            {"x": "NaN", "odd": 2},
        ),
        ("xml", xml(""), {}),
        ("xml", call_text("json", "f", {"a": "1"}), {"a": "1"}),
        ("gemma", gemma("-i:true,Content-Type:'a:b'"), {"-i": True, "Content-Type": "a:b"}),
        (
            "gemma",
            gemma("ids[]:[1,2],xml:lang:1.5,城 市:None"),
            {"ids[]": [1, 2], "xml:lang": 1.5, "城 市": None},
        ),
        (
            "gemma",
            gemma('\'a\': 1, "b": "}", c: {}, d: [{e:\'"\'}]'),
            {"a": 1, "b": "}", "c": {}, "d": [{"e": '"'}]},
        ),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"city": "Oslo"}', {"city": "Oslo"}),
        ("mistral", '[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"a": "}"}', {"a": "}"}),
        ("json", '<tool_call>{"arguments": "{\\"a\\": 1}", "name": "f"}</tool_call>', {"a": 1}),
        (
            "json",
            call_text("json", "f", {"a": "<tool_call></tool_call>"}),
            {"a": "<tool_call></tool_call>"},
        ),
    ],
)
def test_a_call_is_read(models, call_format, said, arguments):
    assert models[call_format].read(said) == ("", "", [arguments])


@pytest.mark.parametrize(
    ("call_format", "said"),
    [
        ("xml", "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n"),
        ("xml", xml("stray\n<parameter=a>\n1\n</parameter>\n")),
        ("gemma", gemma("a:bare")),
        ("gemma", gemma("a:[1}")),
        ("gemma", gemma("a:'open")),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"a": NaN}'),
        ("json", '<tool_call>{"name": "f", "arguments": {"a": 1}, "b": 2}</tool_call>'),
    ],
)
def test_a_broken_call_is_text(models, call_format, said):
    assert models[call_format].read(said) == ("", said, [])


@pytest.mark.parametrize("call_format", FORMATS[:3])
def test_the_closing_delimiter_may_be_left_out_unless_the_answer_was_cut(models, call_format):
    model = models[call_format]
    call = call_text(call_format, "f", {"a": "1"})
    unclosed = call.removesuffix(model.template.markup.call_end.text)
    assert model.read(unclosed + unclosed) == ("", "", [{"a": "1"}] * 2)
    assert model.read(unclosed, ends_turn=False) == ("", unclosed, [])


def test_text_may_follow_a_call_that_has_no_closing_delimiter(models):
    assert models["mistral"].read("[TOOL_CALLS]f[ARGS]{} Done.") == ("", "Done.", [{}])


def test_a_call_inside_the_reasoning_counts_only_if_nothing_follows(models):
    def read(said, **options):
        return models["xml"].read(said, section=Section.REASONING, **options)

    call, real = (call_text("xml", "f", {"a": each}) for each in "12")
    assert read(f"Hm.\n{call}\n{call}") == ("Hm.", "", [{"a": "1"}] * 2)
    assert read(f"Hm.\n{call}\n</think>\n") == ("Hm.", "", [{"a": "1"}])
    assert read(f"Hm.\n{call}", ends_turn=False) == (f"Hm.\n{call}", "", [])
    assert read(f"Hm.\n{call}\nNo.</think>Yes.") == (f"Hm.\n{call}\nNo.", "Yes.", [])
    assert read(f"Hm.\n{call}</think>{real}") == (f"Hm.\n{call}", "", [{"a": "2"}])
    assert read(f"Use <tool_call> tags.</think>{real}") == (
        "Use <tool_call> tags.",
        "",
        [{"a": "2"}],
    )


TEXTS = st.text(st.sampled_from([*'a猫<>/\n \\"{}[],:'])) | st.sampled_from(["007", "null", "None"])
VALUES = st.recursive(
    TEXTS | st.integers() | st.booleans() | st.none(),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["k", "-x", "None"]), inner),
    max_leaves=6,
)


@pytest.mark.parametrize("call_format", FORMATS)
@settings(deadline=None, derandomize=True, database=None, max_examples=100)
@given(text=TEXTS, value=VALUES)
def test_any_arguments_come_back(models, call_format, text, value):
    arguments = {"a": text, "list": [value]}
    assert models[call_format].read(call_text(call_format, "f", arguments))[2] == [arguments]


class Point(BaseModel):
    model_config = ConfigDict(extra="forbid")
    x: Annotated[int, Field(ge=0, le=9)]
    near: "Point | None" = None


class Everything(BaseModel):
    model_config = ConfigDict(extra="forbid")
    amount: Decimal
    at: Point
    code: Annotated[str, Field(pattern=r"^[A-Z]{2}\d", max_length=5)]
    colour: Literal["red", "007"]
    day: date | None
    flags: Annotated[list[bool], Field(min_length=1, max_length=3)]
    free: dict[str, Any] | None = None
    note: str = ""
    ok: bool


class Mixed(BaseModel):
    """XML cannot say this, so its model writes JSON."""

    model_config = ConfigDict(extra="forbid")
    either: Annotated[str, Field(max_length=2)] | int
    pair: tuple[int, Literal["a"]]


EXAMPLE = {
    "amount": 1.5,
    "at": {"near": {"x": 2}, "x": 1},
    "code": "AB1x",
    "colour": "007",
    "day": None,
    "flags": [True],
    "note": 'two\n"lines"',
    "ok": False,
}


@pytest.mark.parametrize("call_format", FORMATS)
def test_under_a_schema_a_model_writes_its_own_syntax(models, call_format):
    model, schema = models[call_format], Everything.model_json_schema()
    in_order = {} if call_format == "gemma" else {"at": {"x": 1, "near": {"x": 2}}}
    said = model.encode(call_text(call_format, "f", EXAMPLE | in_order))
    grammar = model.grammar(schema)()
    for index, token_id in enumerate([*said, model.tokenizer.eos_token_id]):
        assert grammar.allowed()[token_id], model.tokenizer.decode(said[: index + 1])
        grammar.consume([token_id])
    assert model.read(said, schema)[2] == [EXAMPLE]


@pytest.mark.parametrize("call_format", FORMATS)
@pytest.mark.parametrize("kind", [Everything, Mixed])
def test_whatever_a_schema_allows_is_read_as_valid(models, call_format, kind):
    model, schema = models[call_format], kind.model_json_schema()
    new_grammar, end = model.grammar(schema), model.tokenizer.eos_token_id
    closing, markup = model.encode("\n</parameter>\n"), model.template.markup
    enders = [*model.encode('"}]'), markup.inner.token_id, closing[0], end]
    for seed in range(15):
        choose, grammar, said, planned = random.Random(seed), new_grammar(), [], []
        while said[-1:] != [end]:
            allowed = np.flatnonzero(np.frombuffer(grammar.allowed(), np.uint8)).tolist()
            if not planned or planned[0] not in allowed:
                ending = [each for each in enders if each in allowed]
                choice = choose.choice(ending if ending and choose.random() < 0.4 else allowed)
                planned = list(closing) if choice == closing[0] else [choice]
            said.append(planned.pop(0))
            grammar.consume(said[-1:])
        [arguments] = model.read(said[:-1], schema)[2]
        kind.model_validate_json(json.dumps(arguments), strict=True)
