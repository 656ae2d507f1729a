"""When drafts save more time than they take."""

from collections.abc import Sequence
from dataclasses import dataclass

from triptych.engine.drafts.drafter import Draft, Drafter

USUAL_YIELD = 2.5  # the tokens that a step gives an answer while drafts work


@dataclass(frozen=True)
class DraftCosts:
    """A model of a step, whose time is that of its own tokens and of `base_tokens` more."""

    base_tokens: float
    fixed_steps: float  # what a step costs more for having any draft at all
    least_promise: float  # below it, overlapping the steps gains more than drafts would
    most_sequences: int  # in a larger batch there is no arithmetic to spare

    def may_pay(self, drafters: Sequence[Drafter]) -> bool:
        return sum(each.promise() for each in drafters) > len(drafters) * self.least_promise

    def least_chance(self, tokens: int) -> float:
        """How likely a drafted token must be to join a step that has so many tokens."""
        return USUAL_YIELD * tokens / (self.base_tokens + USUAL_YIELD * tokens)

    def pay(self, drafts: Sequence[Draft], tokens: int) -> bool:
        """Whether they should add a larger share to the step's answers than to its time."""
        added_steps = sum(len(each.token_ids) for each in drafts) / (self.base_tokens + tokens)
        added_tokens = sum(each.expected_tokens for each in drafts)
        return added_tokens > len(drafts) * (self.fixed_steps + added_steps)
