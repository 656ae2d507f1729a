"""Assembles the messages of one answer."""

from collections.abc import Iterable

from triptych import v1 as pb
from triptych.errors import TriptychError
from triptych_gateway.text import TextStream


class Answer:
    def __init__(self, request_id: str, text: TextStream) -> None:
        self.token_ids: list[int] = []
        self.finish_reason = pb.FINISH_REASON_UNSPECIFIED
        self._request_id = request_id
        self._text = text

    def extend(self, tokens: Iterable[pb.Token]) -> pb.GenerateResponse:
        """The message for the tokens that the client has not had yet."""
        response = pb.GenerateResponse(request_id="" if self.token_ids else self._request_id)
        for token in tokens:
            if token.index > len(self.token_ids):
                raise TriptychError(f"a worker skipped token {len(self.token_ids)}")
            if token.index == len(self.token_ids):
                self.token_ids.append(token.id)
                self.finish_reason = token.finish_reason
                response.tokens.append(token)
                response.text += self._text.push(token.id)
        return response

    def end(self, prompt_tokens: int) -> pb.GenerateResponse:
        if not self.finish_reason:
            raise TriptychError("decode's stream ended before the answer did")
        return pb.GenerateResponse(
            text=self._text.flush(),
            finish_reason=self.finish_reason,
            usage=pb.Usage(prompt_tokens=prompt_tokens, completion_tokens=len(self.token_ids)),
            request_id=self._request_id,
        )
