"""The ways to guess an answer's next token, with no model.

Tokens are kept as the characters of a string, whose search is then done in C.
"""

from collections.abc import Hashable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from llguidance import LLTokenizer

from triptych.engine.drafts.prediction import Place, Prediction

HISTORY_TOKENS = 8192  # which bounds a token's cost
HISTORY_MATCHES = (12, 6, 3, 2, 1)
OUTLINE_MATCHES = (22, 16, 8, 4, 2, 1)  # the longest spans a DocTags box and the tags around it
NEAR_BYTES = 40  # a word or two that the answer has left out, or spelt otherwise
# An outline's marks, which are beyond any token id.
NUMBER = "\U0010ffff"
COPIED = {"": "\U0010fffe", "word": "\U0010fffd", "line": "\U0010fffc"}  # by the gap after it


class Source(Enum):
    """Where a guess comes from."""

    PREDICTION = auto()  # it goes on from the anchor
    LEAD = auto()  # it goes on from another place in the prediction
    HISTORY = auto()  # what followed these tokens before, in the prompt or the answer
    OUTLINE = auto()  # what followed this markup before, whatever the numbers and text in it


class Guess(NamedTuple):
    """A token, and the circumstances by which to judge how often such a guess is right."""

    token_id: int
    source: Source
    kind: Hashable  # there are few of these, so each is soon learnt
    case: Hashable  # within its kind
    prior: float  # the chance that it is right, before this answer has shown anything


class Context(NamedTuple):
    """An answer so far, in the forms that the guesses read."""

    history: str
    place: Place = Place()
    # The answer with a mark for each number and for each run that was copied from the prediction,
    # and the last token that each of its characters stands for.
    outline: str = ""
    outline_tokens: str = ""


class Guesser:
    """Reads tokens into a `Context`, and guesses the next from that."""

    def __init__(self, vocabulary: LLTokenizer, prediction: str) -> None:
        self._vocabulary = vocabulary
        self._prediction = Prediction(prediction, vocabulary) if prediction else None

    def start(self, token_ids: Sequence[int], place: Place) -> Context:
        return Context("".join(map(chr, token_ids[-HISTORY_TOKENS:])), place)

    def after(self, context: Context, token_id: int) -> Context:
        history, place, outline, outline_tokens = context
        token, piece = chr(token_id), self._vocabulary.decode_bytes([token_id])
        mark = NUMBER if piece.strip().isdigit() else token
        if self._prediction:
            was_copying, place = place.run, self._prediction.after(place, piece)
            if place.run:
                mark = COPIED[self._prediction.gap_at(place.anchor)]
                if was_copying:
                    outline, outline_tokens = outline[:-1], outline_tokens[:-1]
        kept = slice(-HISTORY_TOKENS, None)
        return Context(
            history[kept] + token, place, outline[kept] + mark, outline_tokens[kept] + token
        )

    def guesses(self, context: Context) -> Iterator[Guess]:
        history, _, outline, outline_tokens = context
        if self._prediction:
            yield from self._from_prediction(self._prediction, context)
        if found := _find_earlier(history, HISTORY_MATCHES):
            length, at = found
            is_number = self._vocabulary.decode_bytes([ord(history[at])]).strip().isdigit()
            kind, prior = (length, is_number), length / (length + (15 if is_number else 5))
            yield Guess(ord(history[at]), Source.HISTORY, kind, history[at - 1 : at + 1], prior)
        if (found := _find_earlier(outline, OUTLINE_MATCHES)) and (
            outline[found[1]] not in COPIED.values()
        ):
            length, at = found
            kind = length, outline[at] == NUMBER
            prior = 0.1 if outline[at] == NUMBER else length / (length + 2)
            # The count of recent numbers tells a box's sides apart, of which some seldom move.
            case = outline[-1], outline[at], outline[-15:].count(NUMBER)
            yield Guess(ord(outline_tokens[at]), Source.OUTLINE, kind, case, prior)

    def _from_prediction(self, prediction: Prediction, context: Context) -> Iterator[Guess]:
        place, outline = context.place, context.outline
        last = outline[-1:]
        if place.run:
            if (token_id := prediction.token_at(place.anchor, with_space=True)) is not None:
                run = min(place.run, 3)
                # What opened the run tells a table's cell, which soon ends, from a paragraph.
                prior = 0.5 if last == COPIED["line"] else 0.68 + 0.1 * run
                yield Guess(token_id, Source.PREDICTION, (run, last), outline[-2:-1], prior)
            return
        if (token_id := prediction.token_at(place.anchor, with_space=False)) is not None:
            yield Guess(token_id, Source.PREDICTION, 0, last, 0.2)
        if place.lead and (token_id := prediction.token_at(place.lead, True)) is not None:
            is_near = place.lead - place.anchor in range(NEAR_BYTES)
            prior = min(0.2 * place.lead_tokens + 0.4 * is_near - 0.1, 0.9)
            yield Guess(token_id, Source.LEAD, (place.lead_tokens, is_near), last, prior)


def _find_earlier(text: str, lengths: Sequence[int]) -> tuple[int, int] | None:
    """The first of `lengths` at which the text's end came before, and what place followed it."""
    for length in lengths:
        if (found := text.rfind(text[-length:], 0, len(text) - 1)) >= 0 and len(text) > length:
            return length, found + length
    return None
