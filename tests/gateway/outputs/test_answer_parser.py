"""The parser of reasoning and calls gives one result, however its stream is split."""

import itertools
import json
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.builders.scripted import scripted_checkpoint
from triptych.models.checkpoint import Checkpoint
from triptych_gateway.outputs.answer_parser import AnswerParser, ParsingPlan, Section
from triptych_gateway.outputs.markup import ResponseMarkup

seeded = settings(deadline=None, derandomize=True, database=None, max_examples=200)
SCHEMAS = {"run": {"type": "object", "properties": {"code": {"type": "string"}}}}
CALLS = {
    "none": lambda code: f"\n{json.dumps({'name': 'run', 'arguments': {'code': code}})}\n",
    "xml": lambda code: f"\n<function=run>\n<parameter=code>\n{code}\n</parameter>\n</function>\n",
    "gemma": lambda code: f"call:run{{code:{json.dumps(code)}}}",
}
CALLS["json"] = CALLS["none"]
# Words that nearly begin a tag are the ones that a parser must hold back and then let go.
WORDS = st.lists(st.sampled_from([*"a猫<> \n", "<tool", "</", "_call", "think"]), max_size=8).map(
    "".join
)
PLAIN = WORDS.filter(lambda text: "_call>" not in text and "think>" not in text)


@pytest.fixture(scope="module", params=list(CALLS))
def model(request, tiny, tmp_path_factory):
    folder = scripted_checkpoint(tiny, tmp_path_factory.mktemp("parser"), request.param)
    return SimpleNamespace(markup=ResponseMarkup(Checkpoint(folder)), call=CALLS[request.param])


def parse(markup, parts, draw=None, ends_turn=False):
    """Each part is text or a delimiter. `draw` splits the text between tokens anywhere."""
    spelling, token_ids, runs = {}, [], []
    for is_token, group in itertools.groupby(parts, lambda each: getattr(each, "token_id", None)):
        run = list(group)
        runs += run if is_token else ["".join(getattr(each, "text", each) for each in run)]
    for run in runs:
        if not isinstance(run, str):
            spelling[run.token_id] = run.text
            token_ids.append(run.token_id)
            continue
        cuts = sorted(draw(st.sets(st.integers(0, len(run))))) if draw else []
        for start, stop in itertools.pairwise([0, *cuts, len(run)]):
            token_ids.append(-1 - len(token_ids))
            spelling[token_ids[-1]] = run[start:stop]

    decoder = SimpleNamespace(push=spelling.get, flush=str)
    parser = AnswerParser(
        ParsingPlan(markup, Section.OPENING, SCHEMAS),
        SimpleNamespace(exact_stream=lambda: decoder),
        lambda: decoder,
        lambda: None,
    )
    text = "".join(map(parser.push, token_ids))
    if ends_turn:
        parser.end_turn()
    text += parser.flush()
    calls = [(call.name, json.loads(call.arguments)) for call in parser.calls]
    return parser.reasoning.take(), text, calls


@seeded
@given(data=st.data(), thought=PLAIN, text=PLAIN, codes=st.lists(PLAIN, max_size=3))
def test_what_the_model_said_comes_back(model, data, thought, text, codes):
    markup, parts = model.markup, []
    if reasoning := markup.reasoning:
        parts += [reasoning.start, reasoning.label, thought, reasoning.end]
    parts.append(f"So{text}.")
    for code in codes:
        parts += ["\n", markup.call_start, model.call(f"({code})"), markup.call_end]
    assert parse(markup, parts, data.draw) == (
        thought.strip() if reasoning else "",
        f"So{text}.",
        [("run", {"code": f"({code})"}) for code in codes],
    )


@seeded
@given(data=st.data())
def test_any_split_of_any_stream_gives_the_same_result(model, data):
    markup = model.markup
    pieces = [*markup.delimiters, model.call("x"), "thought\n"]
    parts = data.draw(st.lists(st.sampled_from(pieces) | WORDS, max_size=12))
    ends_turn = data.draw(st.booleans())
    assert parse(markup, parts, data.draw, ends_turn) == parse(markup, parts, None, ends_turn)


@seeded
@given(data=st.data(), code=PLAIN)
def test_a_call_that_is_cut_anywhere_is_text(model, data, code):
    markup, body = model.markup, model.call(code)
    cut = body[: data.draw(st.integers(0, len(body)))]
    result = parse(markup, [markup.call_start, cut], data.draw)
    assert result == ("", markup.call_start.text + cut, [])
