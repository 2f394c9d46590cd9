"""One native function as an op of every framework."""

from __future__ import annotations

from .._registry import pickle_readers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from typing import Any, Literal

    from .._py_func import Spec


def op(
    fn: Callable[..., object],
    out: Callable[..., Spec | Sequence[Spec]] | None = None,
    backward: Callable[..., Any] | None = None,
    *,
    saves: Literal["both", "inputs", "output", "none"] = "both",
    batched: bool = False,
    mutates: Iterable[int] = (),
    autocast: object = None,
) -> Callable[..., Any]:
    """Makes `fn` an op of NumPy, PyTorch, JAX, TensorFlow and other DLPack frameworks.

    The op takes tensors by position and attributes, which are scalars or strings, by keyword. It
    calls `fn(*inputs, *outputs, **attributes)`, which must fill the outputs and do nothing else.

    `out(*specs)` maps the Spec of each input to the Spec of one output, or to a tuple of them.
    `backward(inputs, output, grad)` returns one gradient or None per input. Each of the two also
    gets the attributes that it has a parameter for. Without `out`, the outputs are the `TensorMut`s
    in the Rust signature of `fn`, and have the shapes that `#[shape(..)]` gives them.

    `saves` says what `backward` needs. It gets None in place of `inputs` or `output` if that is not
    saved, and a later in-place layer may then overwrite it.

    `batched` promises that the first axis of every input and output counts independent examples,
    and that `fn` takes more such axes before it. `vmap` is then one call, in which every tensor has
    one more leading axis, and tensors that are sharded along their first axis stay so. Without
    `out`, a named run of leading axes in the Rust signature promises the same of those axes.

    `mutates` has the positions of the inputs that `fn` writes to. It gets each once, in its place
    among the inputs, with its present values. Such an op needs no outputs, for which `out` returns
    `()`, and cannot have a `backward`. NumPy, torch, CuPy and other writable arrays change in
    place, and the call returns the outputs, or None if there are none. In JAX, TensorFlow and MLX
    the call returns the new value of each mutated input, in their order, and then the outputs: as
    one tuple, or as itself if that makes one tensor. A variable of TensorFlow or Keras is
    assigned its new value as well.

    `autocast` is the dtype that floating inputs are cast to while `torch.autocast` is on. As with
    torch's own ops, float64 inputs and mutated ones stay as they are. JAX, TensorFlow and MLX have
    no such mode, and cast when an input is float16 or bfloat16.
    """
    from .calling import Op  # slow to import
    from .options import Options

    return Op(fn, out, backward, Options.checked(saves, batched, mutates, autocast), maker=op)


op.__module__ = "dlbridge"  # as pickles name it


def _restore(token: str, definition: bytes) -> Callable[..., Any]:
    from .pickling import restore

    return restore(token, definition)


pickle_readers["op"] = _restore
