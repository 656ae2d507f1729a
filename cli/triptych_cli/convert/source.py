"""The pages to convert, and how the model is asked for each."""

import mimetypes
from collections import Counter
from dataclasses import replace
from pathlib import Path, PurePath

from triptych import v1 as pb
from triptych_cli.batch.items import BatchItem
from triptych_cli.batch.question import FileQuestion, kind_by_name
from triptych_cli.batch.sources.folder import FolderSource

# A short pattern matches as a multiple of itself, so it must fill 384 tokens to count as a loop.
# A row of dots or a few empty rows of a table are no loop.
LOOPS = {"min_pattern_size": 48, "max_pattern_size": 400, "min_count": 8}
# A little chance leads out of most loops. A ban on repeats would falsify a page that has them.
SECOND_TRY = {"temperature": 0.4, "seed": 1}


def page_question(recipe: pb.PageRecipe, model: str | None, max_tokens: int | None) -> FileQuestion:
    return FileQuestion(
        prompt=recipe.prompt,
        system=None,
        schema=None,
        detail="high",
        max_tokens=max_tokens,
        temperature=0,
        seed=None,
        mm_processor_kwargs=None,
        skip_special_tokens=True,
        model=model,
        file_fields={"dpi": recipe.dpi},
        more={"repetition_detection": LOOPS, "reasoning_effort": "none"},
    )


class PageSource(FolderSource):
    """Each page of a folder's documents and images."""

    tries_twice = True

    def __init__(
        self, root: Path, question: FileQuestion, pages: str, follow_links: bool, upright: bool
    ) -> None:
        super().__init__(root, question, pages, True, [], follow_links, upright)
        self._stems: Counter[str] = Counter()

    def markdown_name(self, name: str) -> str:
        """report.pdf gives report.md, unless another input would too."""
        is_shared = self._stems[_stem(name).casefold()] > 1
        return f"{name if is_shared else _stem(name)}.md"

    def _wants(self, path: str, name: str) -> bool:
        kind = kind_by_name(path)
        if path.endswith(".md"):  # such as our own output
            return False
        if kind not in ("document", "image") and (kind or mimetypes.guess_type(f"/{path}")[0]):
            self.skipped.append(f"{name}: skipped, as it is neither a PDF nor an image")
            return False
        self._stems.update({_stem(name).casefold(), name.casefold()})
        return True

    def _question_for(self, item: BatchItem) -> FileQuestion:
        more = (self.question.more or {}) | SECOND_TRY
        return replace(self.question, more=more) if item.is_second_try else self.question


def _stem(name: str) -> str:
    return str(PurePath(name).with_suffix(""))
