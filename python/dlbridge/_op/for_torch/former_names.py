"""The operators that programs call if they were saved before operators had the argument `rules`.

Such a name has a digest of the bytecode of `out` and `backward`, but not of the values that they
read. So it is served only while all ops that have it agree on those.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

import torch

from ..definition import Definition


class FormerNames:
    """The former names of one operator. Each passes its calls on, with the rules that it means."""

    def __init__(self, library: Any, overload: Any, stem: str, names: object, schema: str) -> None:
        self._library, self._overload, self._stem = library, overload, stem
        self._schema = schema.replace('str rules="", ', "")
        self._signature = repr((names, self._schema)).encode()
        self._rules: dict[bytes, set[str]] = {}

    def add(self, op: Definition, rules: str) -> None:
        _, out, backward = op.parts
        if out is None or op.options.given():
            return
        codes = (getattr(rule, "__code__", None) for rule in (out, backward))
        code = b"".join(it.co_code for it in codes if it)
        if code not in self._rules:
            self._rules[code] = set()
            digest = hashlib.sha256(op.identity + code + self._signature).hexdigest()
            name = f"{self._stem}_{digest[:12]}"
            if not hasattr(torch.ops.dlbridge, name):
                self._library.define(name + self._schema)
                kernel = self._kernel(op.__name__, self._rules[code])
                self._library.impl(name, kernel, "CompositeImplicitAutograd")
        self._rules[code].add(rules)

    def _kernel(self, op_name: str, candidates: set[str]) -> Callable[..., Any]:
        def pass_on(*arguments: Any, traced_as: str = "") -> Any:
            rules, *others = sorted(candidates)
            if any(_fingerprints(other) != _fingerprints(rules) for other in others):
                raise RuntimeError(
                    f"{op_name}(): this program was saved by an earlier release of dlbridge, and "
                    "does not say which of the traced ops with the same code it means. Trace only "
                    "that op in this process, or export the program again."
                )
            return self._overload(*arguments, rules, traced_as=traced_as)

        return pass_on


def _fingerprints(rules: str) -> list[str]:
    return [name.partition(".")[0] for name in rules.split()]
