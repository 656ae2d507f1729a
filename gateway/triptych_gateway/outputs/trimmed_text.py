"""Keeps the whitespace around markup out of a stream of text."""


class TrimmedText:
    """A stream of text that holds back trailing whitespace, which may turn out to be markup."""

    def __init__(self, drops_leading: bool) -> None:
        self.has_begun = False
        self.drops_leading = drops_leading
        self._ready: list[str] = []
        self._held: list[str] = []

    def write(self, text: str) -> None:
        if self.drops_leading and not self.has_begun:
            text = text.lstrip()
        if body := text.rstrip():
            self.release()
            self._ready.append(body)
            self.has_begun = True
        self._held.append(text[len(body) :])

    def release(self) -> None:
        self._ready += self._held
        self.discard()

    def discard(self) -> None:
        self._held = []

    def take(self) -> str:
        text, self._ready = "".join(self._ready), []
        return text
