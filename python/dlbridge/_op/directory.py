"""Names by which a saved program finds the `out` and `backward` of its op in another process."""

from __future__ import annotations

import weakref
from itertools import count
from typing import Literal

from .definition import Definition, alive
from .fingerprint import Fingerprint, fingerprint


class Directory:
    """One rule of the ops that have the same function and options. It keeps those that it names.

    A name is the rule's fingerprint and a number. Where the fingerprint is complete, any rule that
    has it will do in another process. Otherwise that process must define as many such rules, and
    their order tells them apart.
    """

    def __init__(self, like: Definition, rule: Literal["out", "backward"]) -> None:
        self.known: dict[str, Definition] = {}
        self._like, self._rule, self._part = like, rule, 1 if rule == "out" else 2
        self._names: dict[int, str] = {}
        self._fingerprints: weakref.WeakKeyDictionary[Definition, Fingerprint]
        self._fingerprints = weakref.WeakKeyDictionary()

    def name_of(self, op: Definition) -> str:
        rule = op.parts[self._part]
        if id(rule) not in self._names:
            digest, is_complete = self._fingerprint(op)
            stem = digest
            if not is_complete:
                alike = self._alike(digest)
                stem += f":{list(alike).index(id(rule))}:{len(alike)}"
            name = next(it for n in count() if (it := f"{stem}.{n}") not in self.known)
            self._names[id(rule)], self.known[name] = name, op
        return self._names[id(rule)]

    def search(self, name: str) -> Definition | None:
        """The op for a name that another process gave."""
        self._fingerprints.clear()  # a value may have been put right since the last failure
        digest, *place = name.partition(".")[0].split(":")
        alike = list(self._alike(digest).values())
        index, total = map(int, place or (0, len(alike)))
        if not alike or total != len(alike):
            return None
        return self.known.setdefault(name, alike[index])

    def missing(self) -> Exception:
        return RuntimeError(
            f"{self._like.__name__}(): no op of this process has the `{self._rule}` that this "
            "program was saved with. Define the op as the saving process did, with the same code "
            "and the same values for it to read, and as many times if it reads an object. Under "
            "another version of Python, the program may have to be exported again."
        )

    def _alike(self, digest: str) -> dict[int, Definition]:
        """An op for each rule with that digest, by the rule's id and in order of definition."""
        like = self._like
        ops = (reference() for reference in alive.valuerefs())  # another thread may define one
        return {
            id(op.parts[self._part]): op
            for op in ops
            if op is not None
            and (op.fn is like.fn or op.identity == like.identity)
            and op.options == like.options
            and self._fingerprint(op).digest == digest
        }

    def _fingerprint(self, op: Definition) -> Fingerprint:
        if op not in self._fingerprints:
            self._fingerprints[op] = fingerprint(op.parts[self._part])
        return self._fingerprints[op]
