"""The manual's links lead somewhere, the flags that it names exist, and their table is current."""

import re
from pathlib import Path

import pytest

from scripts import generate_flags

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SCRIPTS = [
    *(ROOT / "benchmarks").rglob("*.py"),
    ROOT / "scripts/smoke/__main__.py",
    ROOT / "tests/chaos/__main__.py",
]
OTHER_PROGRAMS_FLAGS = {
    "any": ["--help"],
    "buildah": ["--isolation"],
    "docker": ["--env-file", "--profile", "--scale", "--target"],
    "jq": ["--arg"],
    "kubectl": ["--for", "--from-literal", "--replicas", "--timeout", "--watch"],
    "lm_eval": ["--tasks"],
    "systemctl": ["--now"],
    "vllm": ["--max-model-len", "--max-num-seqs", "--mm-processor-kwargs"],
}
FLAG = r"(?<![\w-])--[a-z][a-z0-9-]*"


def name(page):
    return page.relative_to(ROOT).as_posix()


each_page = pytest.mark.parametrize("page", PAGES, ids=name)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """The names that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def relative_links(page):
    links = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    return [link for link in links if "://" not in link]


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.fixture(scope="module")
def known_flags():
    first_column = re.findall(r"^\|[^|]*", generate_flags.render(), re.MULTILINE)
    known = {"--version", *re.findall(FLAG, "\n".join(first_column))}
    for script in SCRIPTS:
        known.update(re.findall(rf'add(?:_argument)?\(\s*"({FLAG})"', script.read_text()))
    return known.union(*OTHER_PROGRAMS_FLAGS.values())


@each_page
def test_every_link_resolves(page):
    assert [link for link in relative_links(page) if not resolves(page, link)] == []


@each_page
def test_every_flag_exists(page, known_flags):
    text = page.read_text()
    if page.name == "vllm.md":  # the first column of its tables is vLLM's
        text = re.sub(r"^\|[^|]*", "", text, flags=re.MULTILINE)
    assert set(re.findall(FLAG, text)) - known_flags == set()


def test_the_readme_lists_every_page():
    readme, *manual = PAGES
    assert set(map(name, manual)) - set(relative_links(readme)) == set()


def test_the_table_of_flags_is_current():
    advice = "run `python scripts/generate_flags.py`"
    assert generate_flags.PAGE.read_text() == generate_flags.render(), advice
