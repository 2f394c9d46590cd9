"""Every code block of the manual runs, and every link leads somewhere."""

import os
import re
import subprocess
import sys

import pytest
from manual import rust
from manual.pages import PAGES, ROOT, blocks, tokens

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def plain_rust(page):
    return [block for block in blocks(page) if block.language == "rust" and not block.options]


@pytest.fixture(scope="module")
def extension(request):
    """One build for all the pages that were selected."""
    chosen = [item for item in request.session.items if item.originalname == "test_blocks_run"]
    pages = [item.callspec.params["page"] for item in chosen]
    found = [block for page in pages for block in plain_rust(page)]
    return rust.build_extension(found) if found else None


def follow(page, folder):
    """Follows `page` in a process of its own."""
    env = {
        **os.environ,
        "PYTHONPATH": str(ROOT / "tests"),
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
    }
    command = [sys.executable, "-X", "faulthandler", "-m", "manual.reader", page]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600)


@each_page
def test_blocks_run(page, extension, tmp_path):
    links = {name: ROOT / name for name in ("examples", "include", "scripts")}
    for block in plain_rust(page):
        for module in "manual_blocks", *rust.marked("pymodule", block):
            links[f"{module}.so"] = extension
    for block in blocks(page):
        if name := block.options.get("library"):
            links[f"target/release/lib{name}.so"] = rust.build_library(block)
    for name, target in links.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).symlink_to(target)

    done = follow(page, tmp_path)
    if done.returncode != 0:
        pytest.fail(done.stdout + done.stderr, pytrace=False)


@pytest.mark.parametrize(
    ("language", "code", "complaint"),
    [
        ("", "1 + 1", "nothing runs a block of the kind ''"),
        ("toml", "a = 1", "nothing runs a block of the kind 'toml'"),
        ("toml dependencies", 'un-used = { version = "1.0.0" }', "nothing runs un_used"),
        ("python skip", "1", "nothing runs a block of the kind 'skip'"),
        ("rust", "fn unused() {}", "exports nothing and has no main"),
        ("rust", "#[dlbridge::export]\nfn unused() {}", "nothing runs unused"),
        ("c file=unused.c", "int x;", "nothing runs unused"),
        ("python", "assert 1 == 2", "AssertionError"),
        ("pycon", ">>> 1 + 1\n3", "1 of its 1 examples failed"),
        ("pycon", "1 + 1", "0 of its 0 examples"),
        ("console", "$ echo one\ntwo", "but the output is\none"),
        ("sh", "false\ntrue", "failed"),
        ("sh", "make no-such-target", "No rule to make target"),
        ("text", "anything", "printed nothing"),
        ("toml quote=Cargo.toml", "[profile.release]\n[workspace]", "go on with: [workspace]"),
    ],
)
def test_a_wrong_block_fails(language, code, complaint, tmp_path):
    (tmp_path / "page.md").write_text(f"```{language}\n{code}\n```\n")
    done = follow(tmp_path / "page.md", tmp_path)
    assert done.returncode != 0 and complaint in done.stderr


def test_an_omitted_line_may_be_empty(tmp_path):
    (tmp_path / "page.md").write_text("```console\n$ printf 'a 1\\n\\nb'\na ...\n...\nb\n```\n")
    assert follow(tmp_path / "page.md", tmp_path).returncode == 0


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    found = tokens(page)
    titles = [
        found[at + 1].content for at, token in enumerate(found) if token.type == "heading_open"
    ]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_links_lead_somewhere(page):
    parts = [part for token in tokens(page) for part in token.children or ()]
    for link in (part.attrs["href"] for part in parts if part.type == "link_open"):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link
