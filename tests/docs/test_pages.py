"""The manual's links and file names lead to something."""

import inspect
import re

import pytest
from pages import CHECKOUT, PAGES, README, prose, sections

import deepcompile

DOCS = CHECKOUT / "docs"


def exists(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not anchor or not target.exists():
        return target.exists()
    return anchor in {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in sections(target)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_exist(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    paths = re.findall(r"(?<![\w/])(?:benchmarks|csrc|examples|launch|tests)/[\w/.]*\w", page.read_text())
    assert [link for link in links if not exists(link, page)] == []
    assert [path for path in paths if not (CHECKOUT / path).exists()] == []


def test_the_source_cites_pages_that_exist():
    files = [file for folder in ("deepcompile", "examples") for file in (CHECKOUT / folder).rglob("*.py")]
    cited = {link for file in files for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", file.read_text())}
    assert cited and [link for link in cited if not exists(link, README)] == []


def test_the_interface_page_names_every_function_and_option():
    options = list(inspect.signature(deepcompile.prepare).parameters)[2:]
    assert {*deepcompile.__all__, *options} - set(re.findall(r"(?:`|## )(\w+)", prose(DOCS / "api.md"))) == set()
