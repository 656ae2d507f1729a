"""Assembles the messages of one answer."""

from collections.abc import Sequence

from triptych import v1 as pb
from triptych.errors import TriptychError
from triptych_gateway.outputs.detokenizer import Detokenizer
from triptych_gateway.outputs.outbox import Send
from triptych_gateway.outputs.stop_strings import StopFilter


class Answer:
    def __init__(
        self,
        choice_index: int,
        sampling: pb.Sampling,
        stops: list[str],
        spelling: Detokenizer,
        send: Send,
    ) -> None:
        self.sampling = sampling
        self.token_ids: list[int] = []
        self.finish_reason = pb.FINISH_REASON_UNSPECIFIED
        self._choice_index = choice_index
        self._spelling = spelling
        self._send = send
        self._ended = False
        self._text = spelling.stream()
        self._stops = StopFilter(stops)

    @property
    def cut_short(self) -> bool:
        """A stop string has ended it, which decode knows nothing of."""
        return self._stops.stopped

    def extend(self, tokens: Sequence[pb.Token]) -> None:
        """Send the tokens that the client has not had yet."""
        text, new = "", []
        if tokens and tokens[0].index > len(self.token_ids):
            raise TriptychError(f"a worker skipped token {len(self.token_ids)}")
        for token in tokens:
            if token.index == len(self.token_ids) and not self.finish_reason:
                text += self._add(token)
                new.append(token)
        if new:
            self._send(pb.GenerateResponse(choice_index=self._choice_index, text=text, tokens=new))

    def end(self) -> None:
        if not self.finish_reason:
            raise TriptychError("decode's stream ended before the answer did")
        if not self._ended:
            self._ended = True
            last = pb.GenerateResponse(text=self._stops.held, finish_reason=self.finish_reason)
            last.choice_index = self._choice_index
            self._send(last)

    def _add(self, token: pb.Token) -> str:
        self.token_ids.append(token.id)
        piece = self._text.push(token.id) if self._has_text(token) else ""
        if token.finish_reason:
            piece += self._text.flush()
        text = self._stops.push(piece, may_stop=len(self.token_ids) > self.sampling.min_tokens)
        if self._stops.stopped:
            token.finish_reason = pb.FINISH_REASON_STOP
        self.finish_reason, token.choice_index = token.finish_reason, self._choice_index
        if token.HasField("logprob"):
            for logprob in (token.logprob, *token.top_logprobs):
                logprob.utf8 = self._spelling.bytes_of(logprob.id)
        return text

    def _has_text(self, token: pb.Token) -> bool:
        stops = token.finish_reason == pb.FINISH_REASON_STOP
        return not (stops and token.id in self.sampling.stop_token_ids)
