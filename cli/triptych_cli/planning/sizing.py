"""Turns what a request costs each stage into counts of workers, and chooses a topology."""

import math
from dataclasses import dataclass

from triptych_cli.planning.workers import STAGES

SPLIT = "e+p+d"
TOPOLOGIES = (SPLIT, "e+pd", "ep+d", "epd")  # of two that take as many workers, the first is better
SGLANG_TOPOLOGIES = (SPLIT, "e+pd")
# A split keeps answers smooth and lets each stage scale alone, which is worth a few more workers.
WORTHWHILE_SAVING = 0.2


@dataclass(frozen=True)
class Sizing:
    """The workers that a rate of requests needs, each with a device of its own."""

    costs: dict[str, float]  # by stage, a device's seconds for each request
    rate: float
    utilisation: float

    def workers(self, letters: str) -> int:
        """How many workers it takes that each serve these stages, such as "pd".

        It is 0 only if the model has no such stage, since a gateway needs every other.
        """
        if not any(stage[0] in letters for stage in self.costs):
            return 0
        return max(1, math.ceil(self.rate * self._cost(letters) / self.utilisation))

    def total(self, topology: str) -> int:
        return sum(map(self.workers, topology.split("+")))

    def most_rate(self, topology: str) -> float:
        """The requests a second at which those workers would be full."""
        kinds = [letters for letters in topology.split("+") if self._cost(letters)]
        return min(self.workers(letters) / self._cost(letters) for letters in kinds)

    def choose(self, topologies: list[str]) -> str:
        fewest = min(topologies, key=self.total)
        saves_enough = self.total(fewest) <= self.total(SPLIT) * (1 - WORTHWHILE_SAVING)
        return fewest if saves_enough else SPLIT

    def _cost(self, letters: str) -> float:
        return sum(self.costs.get(stage, 0) for stage in STAGES if stage[0] in letters)
