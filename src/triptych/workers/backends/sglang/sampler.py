"""Our sampler, run inside SGLang's scheduler, so that sampling means the same on both back ends.

SGLang's own leaves the prompt out of its repetition penalty, reports log probabilities after the
penalties, cannot resume structured output, and draws a token from logits that are not finite.
"""

import base64
import json
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar, NamedTuple

import torch
from sglang.srt.sampling.custom_logit_processor import (
    UNCOMMITTED_OUTPUT_IDS_KEY,
    CustomLogitProcessor,
)
from torch import Tensor

from triptych import v1 as pb
from triptych.errors import TriptychError
from triptych.models.checkpoint import Checkpoint
from triptych.runner.sampling.sampler import SamplesInTransit, draw
from triptych.runner.sampling.token_counts import TokenCounts
from triptych.runner.sampling.transcript import Logprobs, SampledToken, Transcript
from triptych.runner.tensors import indices_on
from triptych.structured_output.grammar import GrammarSpec
from triptych.workers.backends.interface import GenerationJob

REPORTS = "triptych_reports"  # in an output's `meta_info`, with a `Report` for each token

Results = Callable[[], list[SampledToken | TriptychError]]  # waits for one draw's
TokenPath = tuple[int, ...]  # the tokens that a row of logits follows, past SGLang's output

# One for each of SGLang's scheduler processes, which may make a new `Sampler` at any step.
_TOKEN_COUNTS = TokenCounts()


class Report(NamedTuple):
    """What our sampler made of one token. It is plain data, since it travels with the hand-off."""

    token_id: int | None
    logprobs: Logprobs | None
    error_code: str = ""
    error: str = ""


def generation_options(job: GenerationJob) -> dict[str, Any]:
    """The options that hand a request's sampling over to `Sampler`.

    SGLang itself is greedy and never stops early, and `Sampler` leaves it one token to choose.
    """
    request = pb.DecodeRequest(
        prompt=job.prompt, sampling=job.sampling, generated_token_ids=job.generated
    )
    grammar = job.transcript.grammar
    return {
        "custom_logit_processor": Sampler.to_str(),
        "sampling_params": {
            "temperature": 0,
            "repetition_penalty": 1,
            "ignore_eos": True,
            "max_new_tokens": job.sampling.max_tokens - len(job.generated),
            "custom_params": {
                "request": base64.b64encode(request.SerializeToString()).decode(),
                "grammar": json.dumps(grammar.spec) if grammar else "",
            },
        },
    }


def checked_logprobs(output: dict[str, Any], index: int) -> Logprobs | None:
    """Those of an output's token. Raises unless our sampler chose that very token."""
    reports = output["meta_info"].get(REPORTS, ())
    report = Report(*reports[index]) if index < len(reports) and reports[index] else None
    if report and report.error_code:
        raise TriptychError.with_code(report.error_code, report.error)
    if not report or report.token_id != output["output_ids"][index]:
        raise TriptychError("SGLang gave a token that Triptych's sampler did not choose")
    return report.logprobs and [(token_id, value) for token_id, value in report.logprobs]


class SampledAnswer:
    """One request's transcript and reports, inside the scheduler.

    SGLang slices it as it sends tokens out. Only then is a draw read, so no step waits for one.
    """

    checkpoint: ClassVar[Checkpoint]  # set as the scheduler starts

    def __init__(self, request: Any) -> None:
        self._request = request
        self._draws: dict[int, tuple[Results, int]] = {}  # by the token's index in the output
        self._first: tuple[Any, ...] | None = None  # the first token's report, which prefill made
        self._confirmed = 0  # how many tokens of SGLang's output the transcript has followed
        self._begin()

    @classmethod
    def of(cls, request: Any) -> "SampledAnswer":
        own = request.sampling_params.custom_params  # each row is given only a copy
        if "answer" not in own:
            own["answer"] = cls(request)
        answer: SampledAnswer = own["answer"]
        return answer

    def catch_up(self, uncommitted: TokenPath) -> None:
        """Follow SGLang's output and not our draws, of which it discards those inside a prompt."""
        output_ids = self._request.output_ids
        tail = [*output_ids[self._confirmed :], *uncommitted]
        ours = self.transcript.token_ids[self._start + self._confirmed :]
        if ours != tail[: len(ours)]:  # SGLang took a step back
            self._begin()
            tail, ours = [*output_ids, *uncommitted], []
        for token_id in tail[len(ours) :]:
            if not self.transcript.finish:  # SGLang runs on until the worker's abort reaches it
                self.transcript.append(token_id)
        self._confirmed = len(output_ids)

    def note(self, results: Results, at: int) -> None:
        """Keep the draw of the transcript's next token."""
        index, request = len(self.transcript) - self._start, self._request
        self._draws[index] = results, at
        if not index:  # a hand-off takes a list, and a prompt's step is long enough to wait for
            request.customized_info = {REPORTS: self[:1]}
        elif (earlier := (request.customized_info or {}).get(REPORTS, [])) is not self:
            self._first = earlier[0] if earlier else None
            request.customized_info = {REPORTS: self}

    def __getitem__(self, indices: slice) -> list[tuple[Any, ...] | None]:
        return [self._report(index) for index in range(indices.start or 0, indices.stop)]

    def _report(self, index: int) -> tuple[Any, ...] | None:
        if index not in self._draws:
            return None if index else self._first
        results, at = self._draws.pop(index)
        if isinstance(result := results()[at], TriptychError):
            return tuple(Report(None, None, result.code, str(result)))
        return tuple(Report(*result))

    def _begin(self) -> None:
        own = self._request.sampling_params.custom_params
        request = pb.DecodeRequest.FromString(base64.b64decode(own["request"]))
        spec = GrammarSpec(*json.loads(own["grammar"])) if own["grammar"] else None
        generated = list(request.generated_token_ids)
        job = GenerationJob.from_checked(
            request.prompt, generated, request.sampling, spec, self.checkpoint
        )
        self.transcript: Transcript = job.transcript
        self._start = len(job.transcript)
        self._confirmed = 0


class Sampler(CustomLogitProcessor):  # type: ignore[misc]
    """A logit processor that samples with our own code, and leaves only that token to choose.

    Under speculation a request has a row for each path through its draft. They are drawn from depth
    by depth, along the path that the draws themselves take, which SGLang then accepts.
    """

    supports_uncommitted_output_ids = True

    def __call__(self, logits: Tensor, custom_param_list: list[dict[str, Any]]) -> Tensor:
        places = [
            (SampledAnswer.of(each["__req__"]), tuple(each.get(UNCOMMITTED_OUTPUT_IDS_KEY, ())))
            for each in custom_param_list
        ]
        row_of = {place: row for row, place in enumerate(places)}  # a draft may repeat a path
        roots = dict(reversed(places))
        for answer, path in roots.items():
            answer.catch_up(path)
        chosen = logits.new_zeros(len(logits), dtype=torch.long)
        frontier = list(roots.items())
        while frontier := [place for place in frontier if not place[0].transcript.finish]:
            rows = indices_on(logits.device, [row_of[place] for place in frontier])
            results = _draw(logits.index_select(0, rows), frontier, chosen, rows)
            has_drafts = len(row_of) > len(roots)
            frontier = _accepted(frontier, results(), row_of) if has_drafts else []
        chosen = chosen.index_select(
            0, indices_on(logits.device, [row_of[each] for each in places])
        )
        return logits.zero_().scatter_(1, chosen[:, None], 1)


Place = tuple[SampledAnswer, TokenPath]


def _draw(logits: Tensor, places: list[Place], chosen: Tensor, rows: Tensor) -> Results:
    samples = draw(logits, [answer.transcript for answer, _ in places], _TOKEN_COUNTS)
    chosen.index_copy_(0, rows, samples.token_ids)
    results = cache(SamplesInTransit(samples).wait)
    for at, (answer, _) in enumerate(places):
        answer.note(results, at)
    return results


def _accepted(
    places: list[Place], results: list[SampledToken | TriptychError], drafted: dict[Place, int]
) -> list[Place]:
    """The places one token deeper, where the draft foresaw the token that was drawn."""
    deeper = []
    for (answer, path), result in zip(places, results, strict=True):
        if isinstance(result, SampledToken) and (answer, (*path, result.token_id)) in drafted:
            answer.transcript.append(result.token_id)
            deeper.append((answer, (*path, result.token_id)))
    return deeper
