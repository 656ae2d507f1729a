"""What a request may want of its prompt, besides the next token.

Each keeps its chunks' results by where they start, since a chunk may run twice. A result can be
asked for without a wait once the prompt's last step has ended.
"""

import numpy as np
import torch
from torch import Tensor

from triptych.errors import TriptychError
from triptych.runner.sampling.sampler import NOT_FINITE, report_logprobs
from triptych.runner.sampling.transcript import Token
from triptych.runner.tensors import HostCopy, indices_on


class PooledOutputs:
    """The head's output after the last token, or the mean of those after every token."""

    reads_logits = False

    def __init__(self, is_mean: bool) -> None:
        self.reads_every_token = is_mean
        self._sums: dict[int, tuple[HostCopy, int]] = {}

    def take(self, outputs: Tensor, start: int) -> None:
        self._sums[start] = HostCopy(outputs.sum(dim=0, dtype=torch.float32)), len(outputs)

    def result(self) -> list[float]:
        """With NumPy, since torch would start a second team of threads beside the model's."""
        total = np.sum([copy.wait()[0].numpy() for copy, _ in self._sums.values()], axis=0)
        return list((total / sum(count for _, count in self._sums.values())).tolist())


class PromptLogprobs:
    """How likely the model found each token of the prompt after its first."""

    reads_every_token = reads_logits = True

    def __init__(self, token_ids: list[int], alternatives: int) -> None:
        self._token_ids = token_ids
        self._alternatives = alternatives
        self._reports: dict[int, HostCopy] = {}

    def take(self, outputs: Tensor, start: int) -> None:
        if following := self._token_ids[start + 1 : start + 1 + len(outputs)]:
            logprobs = outputs[: len(following)].log_softmax(dim=1, dtype=torch.float32)
            chosen = indices_on(outputs.device, following)
            self._reports[start] = HostCopy(*report_logprobs(logprobs, chosen, self._alternatives))

    def result(self) -> list[Token]:
        tokens: list[Token] = []
        for _, report in sorted(self._reports.items()):
            for ids, values in zip(*(each.tolist() for each in report.wait()), strict=True):
                if not values[0] <= 0:
                    raise TriptychError(NOT_FINITE)
                tokens.append(
                    Token(ids[0], len(tokens) + 1, None, list(zip(ids, values, strict=True)))
                )
        return tokens
