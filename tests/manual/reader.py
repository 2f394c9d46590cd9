"""Follows one page as its reader would: `python -m manual.reader PAGE`, in a prepared folder."""

import contextlib
import doctest
import importlib
import io
import re
import subprocess
import sys
from pathlib import Path
from types import ModuleType

from manual import rust
from manual.pages import ROOT, blocks

LOOSELY = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
OMISSION = re.compile(r"(//|#)?\s*(\.\.\.)?")


def require(condition, block, problem):
    if not condition:
        sys.exit(f"{block}: {problem}")


def require_output(block, shown, printed):
    pattern = re.sub(r"\.\.\.(\s+\.\.\.)+", "...", shown)  # doctest wants a space between two
    matches = doctest.OutputChecker().check_output(pattern, printed, LOOSELY)
    require(matches, block, f"the page shows\n{shown}\nbut the output is\n{printed}")


def shell(block, script):
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", script],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    require(done.returncode == 0, block, f"{script} failed:\n{done.stdout}")
    return done.stdout


class Reader:
    """Each method follows one kind of block, and returns what that printed."""

    def __init__(self, page):
        self.ahead = blocks(page)
        self.session = ModuleType("__main__")
        self.printed = None

    def read(self):
        while self.ahead:
            block = self.ahead.pop(0)
            kind = next(iter(block.options), block.language)
            follow = getattr(self, f"follow_{kind}", None)
            require(follow, block, f"nothing runs a block of the kind {kind!r}")
            self.printed = follow(block)

    def require_use(self, block, name, also_in=""):
        texts = [also_in, *(later.code for later in self.ahead if later.language != "text")]
        is_used = any(re.search(rf"\b{re.escape(name)}\b", text) for text in texts)
        require(is_used, block, f"nothing runs {name}")

    def follow_rust(self, block):
        names = rust.exports(block) + rust.marked("pyfunction", block)
        require(names or rust.main_of(block), block, "it exports nothing and has no main")
        for name in names:
            self.require_use(block, name, also_in=rust.main_of(block))
        getattr(importlib.import_module("manual_blocks"), block.name)(self.session)

    def follow_library(self, block):
        for name in rust.exports(block):
            self.require_use(block, name)

    def follow_dependencies(self, block):
        for crate in re.findall(r"^[\w-]+", block.code, re.MULTILINE):
            self.require_use(block, crate.replace("-", "_"))

    def follow_python(self, block):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(compile(block.code_in_place, block.page, "exec"), vars(self.session))
        return output.getvalue()

    def follow_pycon(self, block):
        test = doctest.DocTestParser().get_doctest(
            block.code, {}, block.name, str(block.page), block.line
        )
        test.globs = vars(self.session)
        failed, tried = doctest.DocTestRunner(optionflags=LOOSELY).run(test, clear_globs=False)
        require(tried and not failed, block, f"{failed} of its {tried} examples failed")

    def follow_sh(self, block):
        # These targets include the tests themselves.
        dry_make = f'make() {{ command make --dry-run -C "{ROOT}" "$@" >/dev/null; }}\n'
        return shell(block, dry_make + block.code)

    def follow_console(self, block):
        before, *steps = re.split(r"^\$ ((?:.*\\\n)*.*)\n", block.code, flags=re.MULTILINE)
        require(steps and not before, block, "it must start with a command")
        for command, shown in zip(steps[::2], steps[1::2], strict=True):
            require_output(block, shown, shell(block, command))

    def follow_text(self, block):
        require(self.printed, block, "the block before it printed nothing")
        require_output(block, f"...{block.code.strip()}...", self.printed)

    def follow_file(self, block):
        file = Path(block.options["file"])
        self.require_use(block, file.stem)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(block.code)

    def follow_quote(self, block):
        source = block.options["quote"]
        left = iter((ROOT / source).read_text().splitlines())
        for line in block.code.splitlines():
            line = line.strip().removeprefix("$ ")
            if not OMISSION.fullmatch(line):
                pattern = ".*".join(map(re.escape, line.split("...")))
                is_there = any(re.search(pattern, candidate) for candidate in left)
                require(is_there, block, f"{source} does not go on with: {line}")


if __name__ == "__main__":
    reader = Reader(Path(sys.argv[1]))
    # Pickles and tracebacks look for the page's definitions there.
    this_module, sys.modules["__main__"] = sys.modules["__main__"], reader.session
    reader.read()
