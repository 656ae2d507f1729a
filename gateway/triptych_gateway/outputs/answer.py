"""Turns one answer's tokens into the messages that its client gets."""

import codecs
from collections.abc import Sequence

from triptych import v1 as pb
from triptych.errors import TriptychError
from triptych_gateway.outputs.detokenizer import Detokenizer
from triptych_gateway.outputs.outbox import Send
from triptych_gateway.outputs.schema_check import SchemaCheck
from triptych_gateway.outputs.stop_strings import StopFilter


class FormattedText:
    """The text of an answer that has a format: its tokens' own bytes, piece by piece.

    Those are what the format was enforced on. A tokenizer may decode otherwise, as by dropping a
    leading space.
    """

    def __init__(self, detokenizer: Detokenizer) -> None:
        self._detokenizer = detokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token_id: int) -> str:
        return self._decoder.decode(self._detokenizer.bytes_of(token_id))

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)


class AnswerStream:
    """One of a request's `n` answers, as far as its client has been sent it.

    It outlives a failed attempt, so the next one carries on from `token_ids`.
    """

    def __init__(
        self,
        choice_index: int,
        sampling: pb.Sampling,
        stop_strings: Sequence[str],
        detokenizer: Detokenizer,
        send: Send,
        schema_check: SchemaCheck | None = None,
    ) -> None:
        self.sampling = sampling
        self.token_ids: list[int] = []
        self.finish_reason = pb.FINISH_REASON_UNSPECIFIED
        self._choice_index = choice_index
        self._detokenizer = detokenizer
        self._send = send
        self._min_tokens = sampling.min_tokens
        self._has_ended = False
        self._has_format = sampling.HasField("format")
        self._text = FormattedText(detokenizer) if self._has_format else detokenizer.stream()
        self._schema_check = schema_check
        self._sent_pieces: list[str] = []  # kept only for the schema's check
        self._stops = StopFilter(stop_strings)

    @property
    def met_stop_string(self) -> bool:
        """Decode knows nothing of stop strings, so its caller must then end the call."""
        return self._stops.stopped

    def extend(self, tokens: Sequence[pb.Token]) -> None:
        """Sends those of the tokens that the client has not had yet, with their text."""
        if self.finish_reason:
            return
        if tokens and tokens[0].index > len(self.token_ids):
            raise TriptychError(f"a worker skipped token {len(self.token_ids)}")
        text = ""
        new = []
        for token in tokens:
            if token.index == len(self.token_ids) and not self.finish_reason:
                text += self._add(token)
                new.append(token)
        if self._schema_check:
            self._sent_pieces.append(text)
        if new:
            self._send(pb.GenerateResponse(choice_index=self._choice_index, text=text, tokens=new))

    def extend_by_ids(self, token_ids: Sequence[int]) -> bool:
        """As `extend`, for the next tokens when none is the last. Returns whether to go on."""
        response = pb.GenerateResponse(choice_index=self._choice_index)
        add_token = response.tokens.add
        text = ""
        for token_id in token_ids:
            index = len(self.token_ids)
            token = add_token(id=token_id, index=index, choice_index=self._choice_index)
            self.token_ids.append(token_id)
            text += self._stops.push(self._text.push(token_id), may_stop=index >= self._min_tokens)
            if self._stops.stopped:
                token.finish_reason = self.finish_reason = pb.FINISH_REASON_STOP
                break
        if self._schema_check:
            self._sent_pieces.append(text)
        response.text = text
        self._send(response)
        return not self._stops.stopped

    async def end(self) -> None:
        """Sends the last message, once, with the finish reason and any text still held back.

        An answer that breaks its JSON schema gets an error in its place.
        """
        if not self.finish_reason:
            raise TriptychError("decode's stream ended before the answer did")
        if self._has_ended:
            return
        if self._schema_check and self.finish_reason == pb.FINISH_REASON_STOP:
            text = "".join(self._sent_pieces) + self._stops.held
            met_stop_token = self.token_ids[-1] in self.sampling.stop_token_ids
            await self._schema_check.check(text, may_be_cut=self.met_stop_string or met_stop_token)
        self._has_ended = True
        last = pb.GenerateResponse(
            choice_index=self._choice_index, text=self._stops.held, finish_reason=self.finish_reason
        )
        self._send(last)

    def _add(self, token: pb.Token) -> str:
        """Completes the token for the client, and returns the text that is now safe to send."""
        self.token_ids.append(token.id)
        piece = "" if self._is_stop_token(token) else self._text.push(token.id)
        if token.finish_reason:
            piece += self._text.flush()
        text = self._stops.push(piece, may_stop=len(self.token_ids) > self._min_tokens)
        if self._stops.stopped:
            token.finish_reason = pb.FINISH_REASON_STOP
        self.finish_reason = token.finish_reason
        token.choice_index = self._choice_index
        if token.HasField("logprob"):
            for logprob in (token.logprob, *token.top_logprobs):
                logprob.utf8 = self._detokenizer.bytes_of(logprob.id)
        return text

    def _is_stop_token(self, token: pb.Token) -> bool:
        stops = token.finish_reason == pb.FINISH_REASON_STOP
        # `FormattedText` would spell out end-of-text, which the tokenizer's decoder skips.
        return stops and (self._has_format or token.id in self.sampling.stop_token_ids)
