"""What a run makes of its results, besides their own file."""

from triptych_cli.batch.items import BatchItem
from triptych_cli.batch.plan import BatchPlan
from triptych_cli.batch.results import Outcome


class RunReport:
    """Is shown each item's final outcome once. This one makes nothing of them."""

    def __init__(self) -> None:
        self.faults: list[str] = []  # of answers that came, but are not whole

    def begin(self, plan: BatchPlan) -> None:
        """Called before any outcome. It may raise `BatchStopped`."""

    def add(self, item: BatchItem, outcome: Outcome, is_new: bool) -> None:
        """A new outcome comes before it is recorded, so that no crash can leave this behind."""

    async def finish(self) -> None:
        """Called once every item has an outcome."""

    def summary(self) -> str:
        return ""
