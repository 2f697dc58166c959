"""Reads the manual."""

import re

from usage.commands import CHECKOUT

README = CHECKOUT / "README.md"
PAGES = [README, *sorted((CHECKOUT / "docs").glob("*.md"))]
_FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    return [code for kind, code in _FENCE.findall(page.read_text()) if kind == language]


def prose(page):
    return _FENCE.sub("", page.read_text())


def sections(page):
    parts = re.split(r"^#+ (.*)\n", prose(page), flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))
