"""A JAX result is placed as the call's first array was."""

from support import run_python

# JAX reads the number of the CPU's devices once, so this needs a process of its own.
CHECKS = """
import dlbridge, dlbridge_probe, jax, numpy as np, pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

first, second = jax.devices()
mesh = Mesh(np.array([first, second]), ("rows",))
split, whole = NamedSharding(mesh, PartitionSpec("rows")), NamedSharding(mesh, PartitionSpec())
free = jax.numpy.arange(4.0)

def placement(x):
    return x.committed, x.sharding

for probe in dlbridge_probe, dlbridge.load_module(dlbridge_probe.PLUGIN_PATH):
    for x in free, *(jax.device_put(free, where) for where in (first, second, whole)):
        copy = probe.copy_of(x)
        assert (placement(copy), copy.tolist()) == (placement(x), [0, 1, 2, 3])
        assert probe.optional_tensor(x) is x
        made, address = probe.arange_like(x)
        assert placement(made) == placement(x)
        assert made.addressable_data(0).unsafe_buffer_pointer() == address
        transposed = probe.in_kind_of(x, np.arange(6, dtype=np.float32).reshape(3, 2).T)
        assert placement(transposed) == placement(x)
        assert transposed.tolist() == (transposed + 0).tolist() == [[0, 2, 4], [1, 3, 5]]
        seen = []
        probe.call_on_copy(lambda y: seen.append(placement(y)), x)
        assert seen == [placement(x)]

    with jax.default_device(second):
        assert placement(probe.copy_of(free)) == placement(free + 1)

    sharded = jax.device_put(free, split)
    with pytest.raises(BufferError, match="argument 'x' is split among several devices; gather"):
        probe.sum_f32(sharded)
    for shape, expected in ([4], split), ([2, 2], split), ([1, 4], whole), ([], whole):
        result = probe.converted_into_shape(sharded, shape)
        assert placement(result) == (True, expected)
        assert result.ravel().tolist() == [0, 1, 2, 3][: result.size]
"""


def test_with_two_devices():
    run_python(CHECKS, env={"XLA_FLAGS": "--xla_force_host_platform_device_count=2"})
