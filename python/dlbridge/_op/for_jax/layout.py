"""Which axes of a call's tensors count examples."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

Shape = tuple[Any, ...]


class Layout(NamedTuple):
    """The results begin with `loops + rank` leading axes, along which a call may be split."""

    loops: int
    """How many axes the handler loops over. All inputs begin with these, perhaps of size 1."""
    rank: int
    """How many batch axes follow them, which the kernel sees."""
    batched: tuple[bool, ...]
    """Which inputs have the batch axes. The others are shared by the examples of a batch."""
    mutates: tuple[int, ...]
    results: tuple[tuple[Shape, Any], ...]
    """The shape of each result without its leading axes, and its dtype."""

    def leading_rank(self, index: int) -> int:
        """How many of the leading axes input `index` has."""
        return self.loops + self.rank * self.batched[index]

    def leading_shape(self, inputs: Sequence[Any]) -> Shape:
        loops = (
            next((x.shape[axis] for x in inputs if x.shape[axis] != 1), 1)
            for axis in range(self.loops)
        )
        batch = inputs[self.batched.index(True)].shape[self.loops :] if self.rank else ()
        return *loops, *batch[: self.rank]
