"""The numbers by which XLA's programs name a function and its attributes."""

from __future__ import annotations

import hashlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ... import _native
from ..arguments import Attributes
from ..definition import Definition

_MOST_KEPT = 32
"""How many sets of attributes a function keeps for good before any is compiled into a program."""

_functions: dict[bytes, Callable[..., object]] = {}
_identities: dict[int, bytes] = {}
_kept_keys: set[int] = set()
_kept_counts: Counter[bytes] = Counter()
_spare_keys: list[int] = []
_new_keys = itertools.count()


@dataclass(frozen=True)
class Callee:
    """What a custom call runs. It holds no op, since JAX's caches hold it."""

    key: int
    name: str
    fn: Callable[..., object] | None = field(default=None, compare=False, repr=False)
    """None if the key is lent."""
    mutates: tuple[int, ...] = field(default=(), compare=False, repr=False)
    attributes: Attributes = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def of(cls, op: Definition, attributes: Attributes) -> Callee:
        """The key comes from what `fn` and the attributes are, not from the order of their use.

        So a program from a cache or a file finds the same function in another process, or none.
        """
        identity = _identity(op)
        text = repr(sorted(attributes.items())) + (repr(op.mutates) if op.mutates else "")
        digest = hashlib.sha256(identity + text.encode()).digest()
        key = int.from_bytes(digest[:8], "little", signed=True)
        callee = cls(key, op.__name__, op.fn, op.mutates, attributes)
        # An eager call is enough to make a saved program run.
        if not callee.is_kept() and _kept_counts[identity] < _MOST_KEPT:
            _kept_counts[identity] += 1
            callee.keep()
        return callee

    def is_kept(self) -> bool:
        return self.key in _kept_keys

    def keep(self) -> None:
        """Binds the key until the process ends, since an executable may run until then."""
        if self.fn is not None and not self.is_kept():
            _native.xla_bind(self.key, self.fn, self.mutates, self.attributes, False)
            _kept_keys.add(self.key)

    @contextmanager
    def lent(self) -> Iterator[Callee]:
        """The same under a key that serves many in turn. Its calls must end within the block."""
        assert self.fn is not None
        try:
            key = _spare_keys.pop()
        except IndexError:
            key = next(_new_keys)
        _native.xla_bind(key, self.fn, self.mutates, self.attributes, True)
        try:
            yield Callee(key, self.name)
        finally:
            _native.xla_take_back(key)
        # After an exception a call may still be queued. It must not find another function.
        _spare_keys.append(key)


def _identity(op: Definition) -> bytes:
    """The same for all ops of one function, which is kept so that no other gets its id."""
    if id(op.fn) not in _identities:
        identity = op.identity
        if _functions.setdefault(identity, op.fn) is not op.fn:  # a namesake, as after a reload
            _functions[identity := op.token.encode()] = op.fn
        _identities.setdefault(id(op.fn), identity)
    return _identities[id(op.fn)]
