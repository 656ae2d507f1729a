"""Turns one answer's tokens into the messages that its client gets."""

import asyncio
from collections.abc import Sequence

from triptych import v1 as pb
from triptych.errors import InvalidRequest, TriptychError
from triptych_gateway.outputs.answer_parser import AnswerParser
from triptych_gateway.outputs.call_stream import CallStream
from triptych_gateway.outputs.confidence import FieldConfidence
from triptych_gateway.outputs.detokenizer import Detokenizer, TextDecoder
from triptych_gateway.outputs.loops import LoopDetector
from triptych_gateway.outputs.outbox import Send
from triptych_gateway.outputs.schema_check import AnswerChecks
from triptych_gateway.outputs.stop_strings import StopFilter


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
        text: TextDecoder,
        send: Send,
        checks: AnswerChecks,
        loops: LoopDetector | None = None,
        confidence: FieldConfidence | None = None,
    ) -> None:
        self.sampling = sampling
        self.token_ids: list[int] = []
        self.prompt_tokens: list[pb.Token] = []  # which go with its first message
        self.finish_reason = pb.FINISH_REASON_UNSPECIFIED
        # Decode knows nothing of stop strings, loops or a last call, so its caller must end it.
        self.has_stopped_early = False
        self._choice_index = choice_index
        self._detokenizer = detokenizer
        self._send = send
        self._min_tokens = sampling.min_tokens
        self._has_ended = False
        self._text = text
        self._parser = text if isinstance(text, AnswerParser) else None
        self._calls = CallStream(self._parser, checks.calls) if self._parser else None
        self._checks = checks
        self._sent_pieces: list[str] = []  # kept only for the schema's check, and for confidence
        self._stops = StopFilter(stop_strings)
        self._loops = loops
        self._confidence = confidence
        self.has_stop_strings = bool(stop_strings)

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
        if new:
            self._emit(pb.GenerateResponse(choice_index=self._choice_index, text=text, tokens=new))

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
            text += self._stop_if_due(token)
            if self.has_stopped_early:
                break
        response.text = text
        self._emit(response)
        return not self.has_stopped_early

    async def end(self) -> None:
        """Sends the last message, once, with the finish reason and any text still held back.

        An answer that breaks its JSON schema gets an error in its place.
        """
        if not self.finish_reason:
            raise TriptychError("decode's stream ended before the answer did")
        if self._has_ended:
            return
        has_calls = bool(self._parser and self._parser.calls)
        await self._check(has_calls)
        confidence = None
        if self._confidence and not has_calls and self.finish_reason == pb.FINISH_REASON_STOP:
            confidence = await asyncio.to_thread(self._confidence.of, self._whole_text())
        self._has_ended = True
        has_called = has_calls and self.finish_reason == pb.FINISH_REASON_STOP
        last = pb.GenerateResponse(
            choice_index=self._choice_index,
            text=self._stops.held,
            finish_reason=pb.FINISH_REASON_TOOL_CALLS if has_called else self.finish_reason,
            stop_string=self._stops.found,
            field_confidence=confidence,
        )
        if self._calls:
            self._calls.add_to(last)
        self._send(last)

    def _emit(self, response: pb.GenerateResponse) -> None:
        if self.prompt_tokens:
            response.prompt_tokens.extend(map(self._with_bytes, self.prompt_tokens))
            self.prompt_tokens = []
        if self._checks.text or self._confidence:
            self._sent_pieces.append(response.text)
        if self._parser and self._calls:
            response.reasoning = self._parser.reasoning.take()
            self._calls.add_to(response)
        self._send(response)

    async def _check(self, has_calls: bool) -> None:
        if self._parser and self._parser.fault:
            raise InvalidRequest(self._parser.fault)
        if self._calls:
            await self._calls.verify()
        if self._checks.text and not has_calls and self.finish_reason == pb.FINISH_REASON_STOP:
            await self._checks.text.check(self._whole_text())

    def _whole_text(self) -> str:
        return "".join(self._sent_pieces) + self._stops.held

    def _add(self, token: pb.Token) -> str:
        """Completes the token for the client, and returns the text that is now safe to send."""
        self.token_ids.append(token.id)
        ends_turn = token.finish_reason == pb.FINISH_REASON_STOP
        piece = "" if ends_turn and not self._ends_as_text(token.id) else self._text.push(token.id)
        if ends_turn and self._parser:
            self._parser.end_turn()
        if token.finish_reason:
            piece += self._text.flush()
        text = self._stops.push(piece, may_stop=len(self.token_ids) > self._min_tokens)
        self.finish_reason = token.finish_reason
        text += self._stop_if_due(token)
        token.choice_index = self._choice_index
        self._with_bytes(token)
        if self._confidence:
            self._confidence.take(token)
        return text

    def _with_bytes(self, token: pb.Token) -> pb.Token:
        if token.HasField("logprob"):
            for logprob in (token.logprob, *token.top_logprobs):
                logprob.utf8 = self._detokenizer.bytes_of(logprob.id)
        return token

    def _stop_if_due(self, token: pb.Token) -> str:
        """Ends the answer for the reasons that decode cannot see. Returns any text that frees."""
        is_loop = self._loops and self._loops.push(token.id) and not token.finish_reason
        if self._stops.stopped or (self._parser and self._parser.is_complete):
            text, token.finish_reason = "", pb.FINISH_REASON_STOP
        elif is_loop and len(self.token_ids) >= self._min_tokens:
            text = self._stops.push(self._text.flush(), may_stop=False)
            token.finish_reason = pb.FINISH_REASON_REPETITION
        else:
            return ""
        self.finish_reason, self.has_stopped_early = token.finish_reason, True
        return text

    def _ends_as_text(self, token_id: int) -> bool:
        """As in transformers, an end-of-text that is an ordinary token is part of plain text."""
        has_tools = bool(self._parser and self._parser.plan.tool_schemas)
        return not (
            has_tools
            or self.sampling.HasField("format")
            or token_id in self.sampling.stop_token_ids
            or token_id in self._detokenizer.special_token_ids
        )
