"""The two registries are one, in whatever order the libraries come."""

from pathlib import Path

import dlbridge
import dlbridge_probe as probe
import pytest
import tvm_ffi
from interop.peer import LIBRARIES
from support import run_python

LOAD = f"""
        import ctypes
        def load():
            ctypes.CDLL({str(LIBRARIES / "libtvm_ffi.so")!r}, ctypes.RTLD_GLOBAL)
            ctypes.CDLL({str(LIBRARIES / "libtvm_ffi_testing.so")!r})
"""


def test_we_find_theirs():
    assert dlbridge.get_global_func("testing.add_one")(1) == 2
    assert probe.call_global("testing.add_one", 2) == 3
    assert "testing.add_one" in dlbridge.list_global_funcs()
    with pytest.raises(ValueError, match="already registered"):
        dlbridge.register_global_func("testing.add_one", print)
    tvm_ffi.register_global_func("interop.theirs", lambda: "theirs")
    assert probe.call_global("interop.theirs") == "theirs"
    dlbridge.remove_global_func("interop.theirs")
    assert tvm_ffi.get_global_func("interop.theirs", allow_missing=True) is None


def test_they_find_ours():
    probe.register_adder("interop.ours", 1)
    assert tvm_ffi.get_global_func("interop.ours")(1) == 2
    assert dlbridge.list_global_funcs().count("interop.ours") == 1
    dlbridge.register_global_func("interop.ours", lambda x: {"got": x["a"]}, override=True)
    assert dict(tvm_ffi.get_global_func("interop.ours")({"a": 1})) == {"got": 1}
    dlbridge.remove_global_func("interop.ours")
    assert tvm_ffi.get_global_func("interop.ours", allow_missing=True) is None


@pytest.mark.parametrize("first", ["import tvm_ffi", "pass"])
def test_an_extension_alone_publishes_whenever_the_package_is_imported(first):
    run_python(f"""
        import sys
        sys.modules.update(torch=None)  # spares tvm_ffi the import
        {first}
        import dlbridge_probe as probe
        probe.register_adder("early", 1)
        import tvm_ffi
        assert tvm_ffi.get_global_func("early")(1) == 2
    """)


def test_what_was_made_before_the_library_came_works_without_its_package():
    run_python(f"""{LOAD}
        import sys, dlbridge, dlbridge_probe as probe
        early, entries = probe.echo([{{"a": "a long string"}}]), dlbridge.Dict()
        adder = probe.make_adder(1)
        dlbridge.register_global_func("early", adder)
        assert dlbridge.list_global_funcs() == ["early"]
        load()
        get = dlbridge.get_global_func
        assert get("ffi.json.Stringify")(early, None) == '[{{"a":"a long string"}}]'
        get("ffi.DictSetItem")(entries, 1, 2)
        assert entries == {{1: 2}} and get("testing.apply")(adder, 1) == 2
        names = get("ffi.FunctionListGlobalNamesFunctor")()
        assert "early" in map(names, range(names(-1)))
        assert dlbridge.get_class("testing.TestIntPair")(1, 2).sum() == 3
        assert "tvm_ffi" not in sys.modules
    """)


def test_a_stream_that_was_entered_before_the_library_came_reaches_it():
    run_python(f"""{LOAD}
        import sys
        sys.path.insert(0, {str(Path(__file__).parents[1])!r})
        import dlbridge, dlbridge_probe as probe
        from tensors.handmade import Source, table_class
        x = table_class(stream=0x4560)(Source(device=(2, 7), data=0x1000))

        def their_stream():
            return ctypes.CDLL("libtvm_ffi.so").TVMFFIEnvGetStream(2, 7)

        def inside():
            load()
            apply = dlbridge.get_global_func("testing.apply")
            assert apply(lambda _: their_stream(), dlbridge.from_dlpack(x)) == 0x4560
            assert probe.stream_on("cuda:7") == 0x4560

        probe.stream_around(x, inside)
        assert their_stream() == probe.stream_on("cuda:7") == 0
    """)


def test_without_the_library_a_class_says_what_is_missing():
    run_python("""
        import dlbridge
        try:
            dlbridge.get_class("testing.TestIntPair")
        except RuntimeError as error:
            assert "needs libtvm_ffi" in str(error)
        else:
            raise AssertionError
        assert "libtvm_ffi" not in open("/proc/self/maps").read()
    """)
