"""The real frameworks, behind one interface. A missing one is an import error; see `absent`."""

from collections.abc import Callable
from dataclasses import dataclass

import array_api_strict as xp
import dlbridge
import jax
import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
import torch

# Versioned capsules came with NumPy 2.1, and the exchange table with torch 2.10.
OLD_NUMPY = np.lib.NumpyVersion(np.__version__) < "2.1.0"
OLD_TORCH = not hasattr(torch.Tensor, "__dlpack_c_exchange_api__")


@dataclass(frozen=True)
class Kind:
    cls: type
    make: Callable
    """A tensor of this kind with the values of a NumPy array, in memory of its own."""
    to_numpy: Callable
    """An array on the tensor's memory, made without dlbridge."""

    def address(self, tensor):
        return self.to_numpy(tensor).ctypes.data


KINDS = {
    "numpy": Kind(np.ndarray, np.array, np.asarray),
    "torch": Kind(torch.Tensor, torch.tensor, torch.Tensor.numpy),
    "jax": Kind(jax.Array, jnp.array, np.from_dlpack),
    "tensorflow": Kind(tf.Tensor, tf.constant, lambda x: np.asarray(memoryview(x))),
    "arrow array": Kind(
        pa.Array, lambda a: pa.array(a.ravel().tolist(), a.dtype.name), np.from_dlpack
    ),
    "arrow tensor": Kind(pa.Tensor, lambda a: pa.Tensor.from_numpy(a.copy()), np.from_dlpack),
    "mlx": Kind(mx.array, mx.array, lambda x: np.asarray(memoryview(x))),
    "strict": Kind(type(xp.asarray(0)), lambda a: xp.asarray(a.copy()), np.from_dlpack),
}


def floats(*shape, offset=0):
    """The float32 array `[0, 1, …]`, `offset` bytes past a 64-byte boundary."""
    count = int(np.prod(shape))
    raw = np.zeros(4 * count + 128, np.uint8)
    start = -raw.ctypes.data % 64 + offset
    array = raw[start : start + 4 * count].view(np.float32).reshape(shape)
    array[...] = np.arange(count).reshape(shape)
    return array


def skip_if(is_old):
    if is_old:
        pytest.skip("this release of the framework cannot do that")


def frozen(array):
    array.flags.writeable = False
    return array


def native(array):
    """A `dlbridge.Tensor` on the array's memory that does not know of the array."""
    if OLD_NUMPY:
        array = dlbridge.from_dlpack(array)
    return dlbridge.from_dlpack(array.__dlpack__(max_version=(1, 0)))
