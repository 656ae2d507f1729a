"""Strings one answer's guesses into drafts, and learns from the answer which guesses to trust."""

from collections.abc import Hashable
from typing import NamedTuple

from llguidance import LLTokenizer

from triptych.engine.drafts.guesses import Guess, Guesser, Source
from triptych.engine.drafts.prediction import Place
from triptych.runner.sampling.transcript import Transcript

LONGEST_DRAFT = 23
PRIOR_WEIGHT = 2  # as a number of tries
MOST_TO_CATCH_UP = 2 * LONGEST_DRAFT  # more were made in a batch too large for drafts
PROMISE_TOKENS = 32  # about how far back `promise` looks


class Draft(NamedTuple):
    """Guessed tokens, and how many of them are expected to be accepted."""

    token_ids: list[int]
    expected_tokens: float


class HitRates:
    """How often each kind of guess has been right, and each case within a kind."""

    def __init__(self) -> None:
        self._counts: dict[Hashable, tuple[int, int]] = {}  # the hits and the tries

    def chance(self, guess: Guess) -> float:
        chance = guess.prior
        for key in _keys(guess):
            hits, tries = self._counts.get(key, (0, 0))
            chance = (hits + PRIOR_WEIGHT * chance) / (tries + PRIOR_WEIGHT)
        return chance

    def record(self, guess: Guess, is_right: bool) -> None:
        for key in _keys(guess):
            hits, tries = self._counts.get(key, (0, 0))
            self._counts[key] = hits + is_right, tries + 1


def _keys(guess: Guess) -> tuple[Hashable, Hashable]:
    return (guess.source, guess.kind), (guess.source, guess.kind, guess.case)


class Drafter:
    """One answer's source of drafts. It learns from every token, drafted or not."""

    def __init__(
        self, transcript: Transcript, vocabulary: LLTokenizer, prediction: str, model_tokens: int
    ) -> None:
        self._model_tokens = model_tokens  # a prediction may spell one that only the tokenizer has
        # Of the drafted tokens that came from the prediction.
        self.accepted_prediction_tokens = self.rejected_prediction_tokens = 0
        self._token_ids = transcript.token_ids
        self._guesser = Guesser(vocabulary, prediction)
        self._rates = HitRates()
        self._read = transcript.prompt_length
        self._context = self._guesser.start(self._token_ids[: self._read], Place())
        self._promise = float(bool(prediction))
        self._sources: list[Source] = []  # of the last draft's tokens

    def promise(self) -> float:
        """The share of its recent tokens that it could have drafted."""
        self._catch_up()
        return self._promise

    def draft(self, most_tokens: int, least_chance: float) -> Draft:
        """The tokens that each have at least that chance of being accepted."""
        self._catch_up()
        context, chance, expected = self._context, 1.0, 0.0
        token_ids: list[int] = []
        self._sources = []
        while len(token_ids) < min(most_tokens, LONGEST_DRAFT):
            guess = max(self._guesser.guesses(context), key=self._rates.chance, default=None)
            if not guess or guess.token_id >= self._model_tokens:
                break
            if (chance := chance * self._rates.chance(guess)) < least_chance:
                break
            token_ids.append(guess.token_id)
            self._sources.append(guess.source)
            expected += chance
            context = self._guesser.after(context, guess.token_id)
        return Draft(token_ids, expected)

    def count_accepted(self, tokens: int) -> None:
        """Note how much of the last draft a step has accepted."""
        is_predicted = [each in (Source.PREDICTION, Source.LEAD) for each in self._sources]
        self.accepted_prediction_tokens += sum(is_predicted[:tokens])
        self.rejected_prediction_tokens += sum(is_predicted[tokens:])

    def _catch_up(self) -> None:
        new = self._token_ids[self._read :]
        self._read += len(new)
        if len(new) > MOST_TO_CATCH_UP:
            new = new[-MOST_TO_CATCH_UP:]
            skipped = self._token_ids[: self._read - len(new)]
            self._context = self._guesser.start(skipped, self._context.place)
        for token_id in new:
            guesses = list(self._guesser.guesses(self._context))
            best = max(guesses, key=self._rates.chance, default=None)
            is_foreseen = best and best.token_id == token_id and self._rates.chance(best) > 0.5
            self._promise += (bool(is_foreseen) - self._promise) / PROMISE_TOKENS
            for guess in guesses:
                self._rates.record(guess, guess.token_id == token_id)
            self._context = self._guesser.after(self._context, token_id)
