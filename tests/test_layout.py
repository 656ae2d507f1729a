"""The rules that keep the code easy to move in. import-linter checks the layers."""

import ast
import re
from collections import Counter

from tests.support.processes import ROOT
from triptych.models.families.registry import FAMILIES, LANGUAGE_MODELS
from triptych.settings import DEFAULT_MODEL

GENERATED = ROOT / "src/triptych/v1"
SOURCES = {
    path.relative_to(ROOT): ast.parse(path.read_text())
    for folder in ("src", "gateway", "services", "cli")
    for path in (ROOT / folder).rglob("*.py")
    if path.parent != GENERATED
}
CLASSES = [
    (path, node)
    for path, tree in SOURCES.items()
    for node in ast.walk(tree)
    if isinstance(node, ast.ClassDef)
]


def test_every_class_says_what_it_is():
    assert [f"{path}: {node.name}" for path, node in CLASSES if not ast.get_docstring(node)] == []


def test_no_two_classes_share_a_name():
    names = Counter(node.name for _, node in CLASSES)
    assert [name for name, count in names.items() if count > 1] == []


def test_only_the_families_know_their_names():
    """Comments are free to say on which model a figure was measured."""
    model_types = [*LANGUAGE_MODELS, *(name for each in FAMILIES for name in each.model_types)]
    names = re.compile("|".join(re.match("[a-z]+", name)[0] for name in model_types), re.IGNORECASE)
    knowing = [
        str(path)
        for path, tree in SOURCES.items()
        if "families" not in path.parts
        and path.name != "unsupported.py"  # which has other servers' options
        and names.search(ast.unparse(tree).replace(DEFAULT_MODEL, ""))
    ]
    assert knowing == []
