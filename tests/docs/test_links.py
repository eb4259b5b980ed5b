"""Relative links must work on GitHub. The strict build of the site checks them there."""

import json
import re
import subprocess
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).resolve().parents[2]
PATTERNS = ("README.md", "CONTRIBUTING.md", "docs/*.md", "findings/*.md", "tutorials/*.ipynb")
FILES = [file for pattern in PATTERNS for file in sorted(ROOT.glob(pattern))]


def prose(file):
    """The Markdown of a page or a notebook, without its blocks of code."""
    text = file.read_text("utf-8")
    if file.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        text = "\n\n".join("".join(c["source"]) for c in cells if c["cell_type"] == "markdown")
    return re.sub(r"^ *```.*?^ *```", "", text, flags=re.S | re.M)


def links(file):
    """The targets of inline links, images, reference links and HTML tags."""
    text = re.sub(r"`[^`]*`", "", prose(file))
    return re.findall(r'(?:\]\(|^\[[^\]]+\]: +|\b(?:src|href)=")([^\s)"]+)', text, re.M)


def anchors(file):
    """As GitHub makes them from the headings. A repeated heading gets a number."""
    headings = re.findall(r"^#+ +(.*?) *$", prose(file), re.M)
    texts = [re.sub(r"\]\(.*?\)", "", heading).lower() for heading in headings]
    slugs = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in texts]
    earlier = [slugs[:index].count(slug) for index, slug in enumerate(slugs)]
    return {f"{slug}-{n}" if n else slug for slug, n in zip(slugs, earlier, strict=True)}


def broken_links(file, tracked):
    broken = []
    for link in links(file):
        parts = urlsplit(link)
        if parts.scheme:
            continue
        target = (file.parent / unquote(parts.path)).resolve() if parts.path else file
        if target not in tracked or (parts.fragment and parts.fragment not in anchors(target)):
            broken.append(link)
    return broken


@pytest.fixture(scope="module")
def tracked():
    """The files that git tracks, and their folders."""
    listed = subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines()
    return {ROOT / path for name in listed for path in (name, *Path(name).parents)}


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_every_relative_link_leads_to_a_tracked_file_and_heading(file, tracked):
    assert broken_links(file, tracked) == []


def test_a_missing_heading_and_an_untracked_file_are_noticed(tmp_path):
    page, other = tmp_path.resolve() / "page.md", tmp_path.resolve() / "other.md"
    other.write_text("# A `name`, and [a link](page.md)\n```\n# comment\n```\n")
    (tmp_path / "untracked.md").touch()
    good = ["other.md#a-name-and-a-link", "#top", "https://example.org/x.md"]
    bad = ["other.md#comment", "#bottom", "untracked.md", "missing.ipynb"]
    page.write_text("# Top\n`[code](x)` " + " ".join(f"[text]({link})" for link in good + bad))
    assert broken_links(page, {page, other}) == bad
