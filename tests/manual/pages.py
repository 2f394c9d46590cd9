"""The pages of the manual, and their code blocks. CONTRIBUTING.md says what each kind means."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("CONTRIBUTING.md"), *ROOT.glob("docs/*.md")])
HIDDEN_PYTHON = re.compile(r"<!-- python\n(.*)-->\s*", re.DOTALL)


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    """How many lines of the page come before the code."""
    language: str
    code: str
    options: dict[str, str] = field(default_factory=dict)

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def name(self):
        """An identifier that no other block has."""
        return re.sub(r"\W", "_", f"{self.page.stem.lower()}_{self.line}")

    @property
    def code_in_place(self):
        """The code on the lines that it has in the page, so that errors point there."""
        return "\n" * self.line + self.code


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def blocks(page):
    found = []
    for token in tokens(page):
        if token.type in ("fence", "code_block"):
            language, *words = token.info.split() or [""]
            options = dict(word.partition("=")[::2] for word in words)
            found.append(Block(page, token.map[0] + 1, language, token.content, options))
        elif token.type == "html_block" and (hidden := HIDDEN_PYTHON.fullmatch(token.content)):
            found.append(Block(page, token.map[0] + 1, "python", hidden[1]))
    return found
