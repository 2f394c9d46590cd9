"""`tvm_ffi`'s conversion protocols apply to what goes to another library, and to nothing else."""

import ctypes
import traceback

import dlbridge
import dlbridge_probe as probe
import pytest
import tvm_ffi
from interop.peer import theirs
from tensors.handmade import CUDA, Producer, Source

echo = theirs("testing.echo")


def having(method, answer, *bases, **more):
    return type("Wrapper", bases, {method: lambda self: answer, **more})()


def plain(value):
    """The same text for a value, whichever package has wrapped it."""
    if isinstance(value, ctypes.c_void_p):
        return f"pointer {value.value}"
    if isinstance(value, dlbridge.Array | tvm_ffi.Array | list):
        return f"[{', '.join(map(plain, value))}]"
    return str(value)


PROTOCOLS = {
    "__cuda_stream__": ((0, 8), "pointer 8"),
    "__tvm_ffi_opaque_ptr__": (-1, f"pointer {(1 << 64) - 1}"),
    "__tvm_ffi_object__": (tvm_ffi.convert([1]), "[1]"),
    "__tvm_ffi_value__": ([having("__tvm_ffi_int__", 2), "text"], "[2, text]"),
    "__tvm_ffi_int__": (3, "3"),
    "__tvm_ffi_float__": (3, "3.0"),
    "__dlpack_data_type__": ((2, 32, 1), "float32"),
    "__dlpack_device__": ((2, 1), "cuda:1"),
}


@pytest.mark.parametrize("method", PROTOCOLS)
def test_it_arrives_as_under_tvm_ffi_by_every_way(method):
    answer, expected = PROTOCOLS[method]
    value = having(method, answer)
    assert plain(tvm_ffi.get_global_func("testing.echo")(value)) == expected
    assert plain(echo(value)) == plain(echo({"key": [value]})["key"][0]) == expected
    assert plain(probe.apply(echo, value)) == expected
    assert plain(probe.apply(theirs("ffi.ArrayGetItem"), [value], 0)) == expected
    assert plain(theirs("testing.apply")(lambda: value)) == expected
    assert probe.echo(value) is value


def test_a_reflected_class_takes_them_too():
    one, two = having("__tvm_ffi_int__", 1), having("__tvm_ffi_value__", 2)
    assert dlbridge.get_class("testing.TestIntPair")(one, two).sum() == 3
    made = dlbridge.get_class("testing.TestObjectBase")(v_i64=one)
    assert made.v_i64 == 1
    made.v_i64 = two
    assert made.v_i64 == 2


@pytest.mark.parametrize("method", PROTOCOLS)
@pytest.mark.parametrize("base", [int, str, tuple, ctypes.c_int, "callable"])
def test_a_class_with_another_meaning_is_read_as_tvm_ffi_reads_it(method, base):
    def kind(result):
        return "function" if callable(result) else plain(result)

    bases, more = ((), {"__call__": print}) if base == "callable" else ((base,), {})
    value = having(method, PROTOCOLS[method][0], *bases, **more)
    assert kind(echo(value)) == kind(tvm_ffi.get_global_func("testing.echo")(value))


def test_the_classes_that_tvm_ffi_knows_by_name(monkeypatch):
    class Handle:
        pass

    stream = type("CUstream", (), {"__module__": "cuda.bindings.driver", "__int__": lambda _: 8})
    handlers = {Handle: lambda _: 16}
    monkeypatch.setattr(tvm_ffi.core, "_OPAQUE_PTR_HANDLERS", handlers, raising=False)
    assert plain(echo([stream(), Handle()])) == "[pointer 8, pointer 16]"
    assert plain(echo(having("asobject", tvm_ffi.convert([1]), tvm_ffi.ObjectConvertible))) == "[1]"
    assert plain(echo(tvm_ffi.convert([2])._move())) == "[2]"

    error, seen = KeyError("lost"), []
    dlbridge.convert_func(tvm_ffi.convert(seen.append))(error)
    assert (type(seen[0]), seen[0].kind, echo(error)) == (tvm_ffi.core.Error, "KeyError", error)


def test_a_producer_may_tell_its_stream_by_the_protocol():
    producer = type("Telling", (Producer,), {"__tvm_ffi_env_stream__": lambda _: 0x5000})
    assert probe.streams_of(producer(Source(device=(CUDA, 7)))) == [(0x5000, 0x5000)]


@pytest.mark.parametrize("call", [echo, lambda value: probe.apply(echo, value)])
def test_a_protocol_that_goes_wrong_is_an_error(call):
    with pytest.raises(TypeError, match=r"the result of .*Wrapper's __cuda_stream__ must be"):
        call(having("__cuda_stream__", 8))
    with pytest.raises(OverflowError, match="__dlpack_data_type__"):
        call(having("__dlpack_data_type__", (2, 256, 1)))
    with pytest.raises(ZeroDivisionError):
        call(type("Failing", (), {"__tvm_ffi_value__": lambda _: 1 / 0})())
    for method in lambda self: self, lambda self: type(self)():
        with pytest.raises((ValueError, RecursionError), match=r"deep|itself"):
            call(type("Endless", (), {"__tvm_ffi_value__": method})())


@pytest.mark.parametrize("kind", [ValueError, TypeError, IndexError])
@pytest.mark.parametrize("through", [lambda f, *args: f(*args), probe.apply])
def test_an_error_shows_where_it_was_thrown(kind, through):
    with pytest.raises(kind) as caught:
        through(theirs("testing.test_raise_error"), kind.__name__, "boom")
    frames = traceback.extract_tb(caught.value.__traceback__)
    assert (frames[0].filename, str(caught.value)) == (__file__, "boom")
    assert frames[-1].filename.endswith("testing.cc") and frames[-1].lineno > 0
    assert "testing.cc" in "".join(traceback.format_exception(caught.value))
