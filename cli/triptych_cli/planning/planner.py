"""Measures a stack, and makes the plan that `triptych plan` prints."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from triptych.client import AsyncClient
from triptych.errors import Unavailable
from triptych_cli.planning.probes import StageCost, StageProbes
from triptych_cli.planning.sizing import SGLANG_TOPOLOGIES, SPLIT, TOPOLOGIES, Sizing
from triptych_cli.planning.traffic import SyntheticRequests, Traffic
from triptych_cli.planning.workers import STAGES, RunningWorkers

LEAST_BUSY_SHARE = 0.5  # below this, a probe has measured something else than the stage's device


@dataclass(frozen=True)
class Planner:
    """What to plan for, and how long to measure."""

    traffic: Traffic
    utilisation: float
    token_target: float
    probe_seconds: float
    checks: bool  # whether it also runs the traffic itself
    say: Callable[[str], None]  # tells of its progress

    async def plan(self, client: AsyncClient) -> dict[str, Any]:
        workers = RunningWorkers(await client.status())
        if not workers.status.ready:
            raise Unavailable(f"the stack cannot be measured: {workers.status.problem}")
        self.say("sending a first request")
        requests = await SyntheticRequests.calibrate(client, self.traffic)
        probes = StageProbes(client, requests, workers, self.probe_seconds)
        costs = await self._measure(probes)
        measured_rate = None
        if self.checks:
            self.say("running the whole traffic")
            measured_rate = await probes.whole(costs)

        stages = filter(workers.of, STAGES)
        seconds = {stage: costs[stage].seconds if stage in costs else 0 for stage in stages}
        sizing = Sizing(seconds, self.traffic.rate, self.utilisation)
        topology, advice = self._advise(sizing, workers)
        return {
            **{stage: sizing.workers(stage[0]) for stage in STAGES},
            "model": workers.status.model,
            "rate": self.traffic.rate,
            "prompt_tokens": requests.prompt_tokens,
            "seconds_per_request": seconds,
            "most_rate": sizing.most_rate(SPLIT),
            "topology": topology,
            "workers": {letters: sizing.workers(letters) for letters in topology.split("+")},
            "advice": advice,
            "running": {
                **{stage: len(workers.of(stage)) for stage in STAGES},
                "predicted_rate": workers.most_rate(seconds),
                "measured_rate": measured_rate,
            },
            "warnings": _warnings(costs, workers),
        }

    async def _measure(self, probes: StageProbes) -> dict[str, StageCost]:
        """Only the stages that the traffic uses."""
        costs = {}
        if self.traffic.images:
            self.say("measuring the encoders")
            costs["encoder"] = await probes.encoder()
        self.say("measuring prefill")
        costs["prefill"] = await probes.prefill()
        if self.traffic.output_tokens > 1:
            self.say("measuring decode")
            costs["decode"] = await probes.decode(self.token_target)
        return costs

    def _advise(self, sizing: Sizing, workers: RunningWorkers) -> tuple[str, str]:
        """The topology to run, and why."""
        topologies = list(SGLANG_TOPOLOGIES if workers.runs_sglang else TOPOLOGIES)
        unsplit = ""
        image_seconds = sizing.costs.get("encoder", 0) / max(1, self.traffic.images)
        if "epd" in topologies and image_seconds > self.token_target:
            topologies.remove("epd")
            unsplit = (
                f" Without any split it takes {sizing.total('epd')}, but each image would then "
                f"freeze the answers beside it for {image_seconds:.2g} s."
            )
        topology = sizing.choose(topologies)
        if topology == SPLIT:
            return SPLIT, f"Split every stage, over {sizing.total(SPLIT)} workers.{unsplit}"
        verdict = "Do not split" if topology == "epd" else "Split only in part"
        counts = {letters: sizing.workers(letters) for letters in topology.split("+")}
        kinds = [f"{count} {letters}" for letters, count in counts.items() if count]
        return topology, (
            f"{verdict}: --topology {topology} takes {' and '.join(kinds)}, where the full split "
            f"takes {sizing.total(SPLIT)} workers.{unsplit}"
        )


def _warnings(costs: dict[str, StageCost], workers: RunningWorkers) -> list[str]:
    """The reasons why a count may be too high."""
    warnings = [] if workers.is_idle else ["The stack was serving other requests too."]
    for stage, cost in costs.items():
        if cost.best.is_still_rising:
            warnings.append(f"The {stage} stage was still gaining speed; raise --seconds.")
        if cost.best.busy_share < LEAST_BUSY_SHARE:
            warnings.append(
                f"The {stage} stage spent only {cost.best.busy_share:.0%} of its probe in forward "
                "passes, so its cost includes much of the gateway's and this command's."
            )
    return warnings
