"""An op whose function is `capturable` has a handler that XLA may put into a command buffer."""

import ctypes

import dlbridge
import dlbridge_probe as probe
import jax
import pytest
from tensors.handmade import _pointer_of, name_of

LIBRARY = dlbridge.load_module(probe.PLUGIN_PATH)
EXTENSION_METADATA, COMMAND_BUFFER_COMPATIBLE = 1, 1


@pytest.fixture
def launcher():
    def copy(x, out, count, device, stream):
        ctypes.memmove(out, x, 4 * count)

    dlbridge.register_global_func("capturable.copy", copy)
    yield "capturable.copy"
    dlbridge.remove_global_func("capturable.copy")


@pytest.mark.parametrize("side", [probe, LIBRARY], ids=["extension", "library"])
def test_only_a_capturable_function_gets_the_target(side, launcher):
    captured, plain = (
        dlbridge.op(fn, lambda x: x) for fn in (side.captured_into, side.double_into)
    )
    program, x = jax.jit(lambda x: plain(captured(x, launcher=launcher))), jax.numpy.arange(3.0)
    text = program.lower(x).as_text()
    assert text.count("@dlbridge_capturable_op(") == text.count("@dlbridge_op(") == 1
    assert program(x).tolist() == [0, 2, 4]


def traits_of(capsule):
    """Asks as XLA does when a handler is registered."""
    metadata = (ctypes.c_uint64 * 5)(0, 0, 0, 0, 0xFF)
    extension = (ctypes.c_uint64 * 4)(32, EXTENSION_METADATA, 0, ctypes.addressof(metadata))
    frame = (ctypes.c_uint64 * 32)(256, ctypes.addressof(extension))
    handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
    assert handler(_pointer_of(capsule, name_of(capsule)))(frame) is None
    return metadata[4]


@pytest.mark.parametrize(("capturable", "traits"), [(False, 0), (True, COMMAND_BUFFER_COMPATIBLE)])
def test_the_handler_tells_xla(capturable, traits):
    assert traits_of(dict(dlbridge._native.xla_handlers(capturable))["CUDA"]) == traits
