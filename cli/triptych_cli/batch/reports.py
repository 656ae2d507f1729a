"""What a run makes of its results, besides their own file."""

from collections.abc import Awaitable, Callable

from triptych_cli.batch.items import BatchItem
from triptych_cli.batch.plan import BatchPlan
from triptych_cli.batch.question import FileQuestion
from triptych_cli.batch.results import Outcome

Ask = Callable[[FileQuestion], Awaitable[Outcome]]  # about the same file


class RunReport:
    """Is shown each item's final outcome once. This one makes nothing of them."""

    follows_up = False

    def __init__(self) -> None:
        self.faults: list[str] = []  # of answers that came, but are not whole

    def begin(self, plan: BatchPlan) -> None:
        """Called before any outcome. It may raise `BatchStopped`."""

    async def follow_up(self, outcome: Outcome, ask: Ask) -> Outcome:
        """What to record in place of a new success, once any further questions are answered."""
        return outcome

    def add(self, item: BatchItem, outcome: Outcome, is_new: bool) -> None:
        """A new outcome comes before it is recorded, so that no crash can leave this behind."""

    async def finish(self) -> None:
        """Called once every item has an outcome."""

    def summary(self) -> str:
        return ""
