"""Single primitives (ns per tensor or per operation), and JAX's callbacks inside jit."""

from functools import partial
from typing import Any

import jax
import numpy as np
import pb_pybind11_torch as libtorch
import pb_tricks as native
import torch
from columns import Function, Impl
from jax.experimental.buffer_callback import buffer_callback
from jaxlib import _jax
from results import PRIMITIVE_COLUMN, Key
from rows import HELD, cb_ints, cb_tensors, noop0, noop3, scalar, tensor
from timing import Case, python_loop


def summed(loop: Function, x: object, each: int = 14) -> Case:
    """A native loop that adds up `each` per operation; by default, the read of HELD[1]."""
    assert loop(x, 3) == 3 * each
    return partial(loop, x)


def made(loop: Function, x: object = None) -> Case:
    """A native loop that makes and frees tensors, and returns the last."""
    t = loop(x, 3)
    t = torch.from_dlpack(t) if type(t).__name__ == "PyCapsule" else t
    assert np.from_dlpack(t).tolist() == HELD[0]
    return partial(loop, x)


def called(fn: Function, args: tuple[object, ...], expected: object) -> Case:
    return scalar(args, expected, Impl(fn))


def jit_cases(name: str, step: Function) -> dict[str, Case]:
    """One callback per jit call, and many chained in a loop inside one jit call."""
    x = tensor("jax", HELD[0])
    once = jax.jit(step)
    looped = jax.jit(lambda x, n: jax.lax.fori_loop(0, n, lambda _, y: step(y), x))
    assert once(x)[0] == 1 and looped(x, 7)[0] == 7
    return {
        f"jit: {name}, one per jit call": python_loop("f(x).block_until_ready()", f=once, x=x),
        f"jit: {name}, per fori_loop step": lambda n: looped(x, n).block_until_ready(),
    }


def jax_callbacks() -> dict[str, Case]:
    spec = jax.ShapeDtypeStruct((4,), np.float32)
    one, ready = np.float32(1), np.float32(HELD[1])

    def in_place(context: object, out: Any, x: Any) -> None:
        np.add(np.asarray(x), one, out=np.asarray(out))

    def constant(callback: Function) -> Case:
        f = jax.jit(lambda x: jax.pure_callback(callback, spec, x))
        assert f(tensor("jax", HELD[0])).tolist() == HELD[1]
        return python_loop("f(x).block_until_ready()", f=f, x=tensor("jax", HELD[0]))

    return {
        **jit_cases("x + 1, no callback", lambda x: x + 1),
        **jit_cases(
            "pure_callback (numpy x + 1)",
            partial(jax.pure_callback, lambda x: np.asarray(x) + one, spec),
        ),
        **jit_cases("buffer_callback (numpy x + 1)", buffer_callback(in_place, spec)),
        "jit: pure_callback returning a constant, one per jit call": constant(lambda x: ready),
    }


def cases() -> dict[Key, Case]:
    native.setup(torch.Tensor)
    array, torch_tensor, jax_array = (tensor(kind, HELD[1]) for kind in ("numpy", "torch", "jax"))
    found = {
        "call: Python def, 0 args": called(noop0, (), None),
        "call: Python def, 3 args": called(noop3, (1, 2, 3), None),
        "numpy in: struct fields": summed(native.numpy_struct, array),
        "numpy in: buffer protocol": summed(native.buffer, array),
        "numpy in: __dlpack__": summed(native.dunder, array),
        "numpy in: failed exchange-API lookup on the type": summed(native.api_lookup, array, 0),
        "numpy out: NewFromDescr, no owner": made(native.make_numpy_bare),
        "numpy out: NewFromDescr + owner object": made(native.make_numpy),
        "numpy out: np.from_dlpack(C object)": made(native.make_via_own, np.from_dlpack),
        "numpy out: callback, 3 recycled arrays": cb_tensors(
            "numpy", Impl(native.cb_numpy_recycled)
        ),
        "own out: C object": made(native.make_own),
        "own out: DLPack capsule": made(native.make_capsule),
        "torch in: TensorImpl fields (links libtorch)": summed(libtorch.unpack, torch_tensor),
        "torch in: 3-tensor call on TensorImpl fields": called(
            libtorch.raw_in, (torch_tensor, torch_tensor, torch_tensor), 42
        ),
        "torch in: seven aoti_torch_get_* shim calls": summed(libtorch.shim, torch_tensor),
        "torch in: dltensor_from_py_object_no_sync": summed(native.torch_view, torch_tensor),
        "torch in: managed_tensor_from_py_object_no_sync + deleter": summed(
            native.torch_managed, torch_tensor
        ),
        "torch in: exchange-API lookup on the type": summed(native.api_lookup, torch_tensor, 1),
        "torch in: current_work_stream(CPU)": summed(native.torch_stream, torch_tensor, 1),
        "torch in: data_ptr()": summed(native.address_from, torch_tensor.data_ptr),
        "torch in: _C._to_dlpack": summed(
            native.capsule_from, partial(torch._C._to_dlpack, torch_tensor)
        ),
        "torch in: __dlpack__": summed(native.dunder, torch_tensor),
        "torch out: at::from_blob, no Python object": summed(libtorch.from_blob, None, 1),
        "torch out: managed_tensor_to_py_object_no_sync": made(native.make_torch),
        "torch out: managed_tensor_allocator + to_py_object": made(native.make_torch_allocated),
        "torch out: _C._from_dlpack(capsule)": made(native.make_via_capsule, torch._C._from_dlpack),
        "torch out: torch.from_dlpack(C object)": made(native.make_via_own, torch.from_dlpack),
        "torch out: callback, 3 cached tensors": cb_tensors("torch", Impl(native.cb_torch_cached)),
        "jax in: buffer protocol, strides + format": summed(native.buffer, jax_array),
        "jax in: buffer protocol, PyBUF_SIMPLE": summed(native.simple_buffer, jax_array),
        "jax in: unsafe_buffer_pointer(), which does not wait for the result": summed(
            native.address_from, jax_array.unsafe_buffer_pointer
        ),
        "jax in: unsafe_buffer_pointer() + aval": summed(native.jax_methods, jax_array),
        "jax in: unsafe_buffer_pointer() + aval + is_ready()": summed(
            native.jax_methods_ready, jax_array
        ),
        "jax in: _jax.buffer_to_dlpack_managed_tensor": summed(
            native.capsule_from, partial(_jax.buffer_to_dlpack_managed_tensor, jax_array)
        ),
        "jax in: __dlpack__": summed(native.dunder, jax_array),
        "jax in: __dlpack_device__": called(jax_array.__dlpack_device__, (), (1, 0)),
        "jax out: jax.dlpack.from_dlpack(C object)": made(
            native.make_via_own, jax.dlpack.from_dlpack
        ),
        "GIL: release + reacquire": summed(native.gil_release, None, 1),
        "GIL: Ensure/Release, already held": summed(native.gil_ensure_held, None, 1),
    }
    for state, loop in (("new", native.thread_fresh), ("kept", native.thread_kept)):
        label = f"GIL: foreign thread, {state} thread state"
        found[f"{label}, no call"] = partial(loop, None)
        found[f"{label}, 3-int call"] = cb_ints(True, Impl(loop))
    for via, fn in (("builtin", native.packed), ("vectorcall object", native.packed_object())):
        for what, args, expected in (
            ("no args", (), 0),
            ("2 ints", (1, 2), 3),
            ("3 numpy", (array, array, array), 42),
            ("3 torch", (torch_tensor, torch_tensor, torch_tensor), 42),
        ):
            found[f"TVM ABI via {via}: {what}"] = called(fn, args, expected)
    found |= jax_callbacks()
    return {(label, PRIMITIVE_COLUMN, ""): case for label, case in found.items()}
