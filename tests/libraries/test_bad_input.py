"""Whatever cannot be loaded gives an error that names the file and the cause."""

import os
import shutil
from pathlib import Path

import dlbridge
import dlbridge_probe as probe
import pytest
from libraries.toolchain import c_library, package, run, run_alone
from support import run_python


def refusal(path, kind=OSError):
    with pytest.raises(kind) as raised:
        dlbridge.load_module(path)
    assert str(path) in str(raised.value)
    return str(raised.value)


def test_a_missing_file(tmp_path):
    assert "No such file" in refusal(tmp_path / "absent.so", FileNotFoundError)
    refusal("libc.so.6", FileNotFoundError)  # a bare name is not searched for


@pytest.mark.parametrize("length", [0, 3, 64, 5000])
def test_a_file_that_is_cut_short(tmp_path, length):
    (tmp_path / "short.so").write_bytes(Path(probe.PLUGIN_PATH).read_bytes()[:length])
    assert "not a shared library" in refusal(tmp_path / "short.so")


def test_what_is_no_library(tmp_path):
    (tmp_path / "text.c").write_text("int this_is_source_text = 1;")
    run("cc", "-c", tmp_path / "text.c", "-o", tmp_path / "object.o")
    os.mkfifo(tmp_path / "pipe")
    for name in "text.c", "object.o", "pipe", "":
        assert "not a shared library" in refusal(tmp_path / name)
    with pytest.raises(TypeError):
        dlbridge.load_module(3)
    with pytest.raises((ValueError, OSError), match="NUL"):
        dlbridge.load_module("a\0b")


def test_a_missing_symbol(tmp_path):
    module = dlbridge.load_module(c_library(tmp_path / "empty.so", "int other;"))
    assert dir(module) == []
    with pytest.raises(AttributeError, match=r"empty\.so has no function 'f'.*__tvm_ffi_f"):
        module.f()


def test_an_unresolved_symbol(tmp_path):
    path = c_library(tmp_path / "lib.so", "int nowhere(void); int f(void) { return nowhere(); }")
    assert "nowhere" in refusal(path)


def test_an_unresolved_dependency(tmp_path):
    gone = c_library(tmp_path / "libgone.so", "int g(void) { return 0; }")
    source = "int g(void); int f(void) { return g(); }"
    path = c_library(tmp_path / "lib.so", source, f"-L{tmp_path}", "-lgone")
    gone.unlink()
    assert "libgone.so" in refusal(path)


def test_an_unsupported_version_of_dlbridge(tmp_path):
    path = c_library(tmp_path / "lib.so", "int dlbridge_abi_version(void) { return 99; }")
    assert "ABI version 99, and this loader supports 1" in refusal(path, ImportError)


def test_a_library_that_hides_how_to_join_it(tmp_path):
    path = c_library(tmp_path / "lib.so", "int dlbridge_abi_version(void) { return 1; }")
    assert "hides the symbol __dlbridge_join" in refusal(path, ImportError)


def test_a_library_of_a_release_with_another_state_table(tmp_path):
    # A real library does the comparing, and is shown a table of version 99 in place of ours.
    source = """
        void *dlsym(void *, const char *);
        int dlbridge_abi_version(void) { return 1; }
        void *__dlbridge_join(void *ours) {
            static const long long other[64] = {99};
            void *(*join)(const void *) = dlsym((void *)-1 /* RTLD_NEXT */, "__dlbridge_join");
            return join(other);
        }
    """
    real = shutil.copy(probe.PLUGIN_PATH, tmp_path / "real.so")
    path = c_library(tmp_path / "lib.so", source, "-Wl,--no-as-needed", real)
    assert "state table 99, but this library needs 1" in refusal(path, ImportError)
    assert dlbridge.load_module(real).echo(1) == 1


@pytest.mark.parametrize("name", ["dlbridge", "dlbridge_probe"])
def test_an_extension_after_one_of_an_incompatible_release(name):
    said = run_python(f"""
        import ctypes as c
        api, key, table = c.pythonapi, b"dlbridge.runtime", (c.c_uint32 * 256)(99, 1024)
        api.PyCapsule_New.restype = c.py_object
        api.PyInterpreterState_Get.restype = api.PyInterpreterState_GetDict.restype = c.c_void_p
        state = api.PyInterpreterState_GetDict(c.c_void_p(api.PyInterpreterState_Get()))
        c.cast(state, c.py_object).value[key.decode()] = api.PyCapsule_New(table, key, None)
        try:
            import {name}
        except ImportError as error:
            print(error)
    """)
    assert "this process already uses an incompatible dlbridge" in said.stdout


def attempt(path, site, libtvm_ffi=None):
    """What a new process says to the library. It must then recover, given the real libtvm_ffi."""
    real = str(package("tvm_ffi") / "lib/libtvm_ffi.so")
    code = f"""
        import dlbridge
        try:
            dlbridge.load_module({str(path)!r}, libtvm_ffi={libtvm_ffi and str(libtvm_ffi)!r})
        except Exception as error:
            print(type(error).__name__, error)
        dlbridge.load_module({str(path)!r}, libtvm_ffi={real!r})
    """
    return run_alone(code, site)


def test_libtvm_ffi_is_absent(theirs_path, only_dlbridge, tmp_path):
    indirect = c_library(tmp_path / "indirect.so", "", "-Wl,--no-as-needed", theirs_path)
    for path in theirs_path, indirect:
        said = attempt(path, only_dlbridge)
        assert said.startswith("ImportError") and "`pip install apache-tvm-ffi`" in said
    assert "absent.so" in attempt(theirs_path, only_dlbridge, tmp_path / "absent.so")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("void TVMFFIGetVersion(int *v) { v[1] = 2; }", "version 0.2.0, and dlbridge supports 0.1"),
        ("", "too old, or not libtvm_ffi"),
    ],
)
def test_an_unsupported_libtvm_ffi(theirs_path, only_dlbridge, tmp_path, source, cause):
    other = c_library(tmp_path / "libtvm_ffi.so", source, "-Wl,-soname,libtvm_ffi.so")
    assert cause in attempt(theirs_path, only_dlbridge, other)


def test_a_function_is_not_mistaken_for_a_dependencys_of_the_same_name(tmp_path):
    source = """
        int __tvm_ffi_greet(void *self, void *args, int count, long long *result) {
            result[0] = 1;  /* an int */
            result[1] = 42;
            return 0;
        }
    """
    path = c_library(tmp_path / "wrapper.so", source, "-Wl,--no-as-needed", probe.PLUGIN_PATH)
    greet = dlbridge.load_module(path).greet
    assert greet() == 42 and not greet.__doc__


def test_data_is_never_called(tmp_path):
    source = "int __tvm_ffi_x = 1, __tvm_ffi__doc_f = 1; int __tvm_ffi_f(void) { return 0; }"
    module = dlbridge.load_module(c_library(tmp_path / "data.so", source))
    assert dir(module) == ["f"] and module.f() is None
