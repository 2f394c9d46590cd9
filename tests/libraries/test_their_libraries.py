"""Libraries written against tvm-ffi, and kernels that TVM compiled, hosted by dlbridge."""

import os
import sys
import threading

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
import torch
from libraries.toolchain import ROOT, against_tvm_ffi, c_library, install, package, run, run_alone
from support import run_python

OLDER_RELEASES = ["0.1.9", "0.1.12"]
LIBTVM_FFI = package("tvm_ffi") / "lib/libtvm_ffi.so"


@pytest.fixture(scope="module")
def theirs(theirs_path):
    return dlbridge.load_module(theirs_path)


def test_inspect_and_stubs_read_their_metadata(theirs_path):
    command = sys.executable, "-m", "dlbridge"
    listing = run(*command, "inspect", theirs_path)
    assert listing.startswith("add(arg0: int, arg1: int, /) -> int\n    Adds two ints.\n")
    assert "increment(arg0: tensor, /) -> None" in listing
    stub = run(*command, "stubs", theirs_path, "--output", "-")
    assert "def describe(arg0: Callable[..., Any], /) -> str: ..." in stub


def test_listing_docs_and_calls(theirs):
    assert dir(theirs) == [
        "add",
        "call",
        "call_global",
        "call_on_thread",
        "call_with",
        "describe",
        "fail",
        "increment",
        "iota",
    ]
    assert (theirs.add.__name__, theirs.add.__doc__) == ("add", "Adds two ints.")
    assert theirs.add(1, 2) == 3
    with pytest.raises(IndexError, match="theirs"):
        theirs.fail()
    with pytest.raises(TypeError, match="takes no keywords"):
        theirs.add(1, b=2)


@pytest.mark.parametrize("x", [np.zeros(2, np.float32), torch.zeros(2)])
def test_it_writes_our_tensors_in_place(theirs, x):
    theirs.increment(x)
    assert x.tolist() == [1, 1]


def test_it_cannot_write_a_read_only_tensor(theirs):
    x = np.frombuffer(bytes(8), np.float32)
    with pytest.raises(BufferError, match="read-only"):
        theirs.increment(x)
    assert x.tolist() == [0, 0]


def test_it_allocates_its_result_through_dlbridge(theirs_path, only_dlbridge):
    code = f"""
        import dlbridge
        iota = dlbridge.load_module({str(theirs_path)!r}, libtvm_ffi={str(LIBTVM_FFI)!r}).iota
        cpu, cuda = dlbridge.Device("cpu"), dlbridge.Device("cuda:1")
        result = dlbridge.Executor().submit(iota, 3, cpu).result()
        print(memoryview(result).tolist(), result.data_ptr() % 64, iota(0, cpu).shape)
        for arguments in (3, cuda), (1 << 55, cpu):
            try:
                iota(*arguments)
            except Exception as error:
                print(type(error).__name__, error)
    """
    assert run_alone(code, only_dlbridge).splitlines() == [
        "[0.0, 1.0, 2.0] 0 (0,)",
        "RuntimeError the caller lends no allocator for tensors on cuda:1",
        f"MemoryError no memory for a float32[{1 << 55}] tensor",
    ]


def test_it_calls_back_from_its_own_thread(theirs):
    assert theirs.call(threading.get_ident) == threading.get_ident()
    assert theirs.call_on_thread(threading.get_ident) != threading.get_ident()
    assert theirs.call_on_thread(probe.renamed) is True
    assert theirs.describe(lambda: int("x")).startswith("ValueError: invalid literal")
    assert probe.apply_on_thread(theirs.add, 1, 2) == 3


@pytest.mark.parametrize("name", ["call", "call_on_thread"])
@pytest.mark.parametrize("error", [SystemExit(3), type("Mine", (ValueError,), {})("mine")])
def test_an_exception_through_its_frames_is_the_same_object(theirs, name, error):
    def fail():
        raise error

    with pytest.raises(type(error)) as raised:
        getattr(theirs, name)(lambda: probe.apply(fail))
    assert raised.value is error


def test_a_c_library_and_hold_gil(tmp_path):
    source = """
        #include <tvm/ffi/c_api.h>
        int PyGILState_Check(void);
        int __tvm_ffi_has_gil(void *self, const TVMFFIAny *args, int count, TVMFFIAny *result) {
          if (count) return TVMFFIErrorSetRaisedFromCStr("TypeError", "from C"), -1;
          *result = (TVMFFIAny){.type_index = kTVMFFIBool, .v_int64 = PyGILState_Check()};
          return 0;
        }
    """
    path = c_library(tmp_path / "gil.so", source, f"-I{package('tvm_ffi')}/include")
    assert dlbridge.load_module(path).has_gil() is False
    assert dlbridge.load_module(path, hold_gil=True).has_gil() is True
    with pytest.raises(TypeError, match="from C"):
        dlbridge.load_module(path).has_gil(1)


def exercise(path, libtvm_ffi, options=""):
    """Code that uses the library, and checks which libtvm_ffi serves it."""
    return f"""
        import array, dlbridge
        dlbridge.register_global_func("earlier", lambda: 7)
        theirs = dlbridge.load_module({str(path)!r}, {options})
        assert theirs.call_global("earlier") == 7
        x, error = array.array("f", [1]), OSError()
        theirs.increment(x)
        assert (x[0], theirs.add.__doc__) == (2, "Adds two ints.")
        def fail():
            raise error
        for call, check in [
            (theirs.fail, lambda raised: type(raised) is IndexError),
            (lambda: theirs.call_on_thread(fail), lambda raised: raised is error),
        ]:
            try:
                call()
            except Exception as raised:
                assert check(raised), raised
            else:
                raise AssertionError
        assert not {{"tvm_ffi", "torch"}} & set(sys.modules)
        mapped = {{line.split()[-1] for line in open("/proc/self/maps") if "_ffi.so" in line}}
        assert mapped == {{{str(libtvm_ffi.resolve())!r}}}, mapped
    """


def test_libtvm_ffi_is_found_in_its_package_without_an_import(theirs_path, only_dlbridge):
    run_alone(exercise(theirs_path, LIBTVM_FFI), only_dlbridge, package("tvm_ffi").parent)


def test_libtvm_ffi_is_found_at_a_stated_path(theirs_path, only_dlbridge):
    run_alone(exercise(theirs_path, LIBTVM_FFI, f"libtvm_ffi={str(LIBTVM_FFI)!r}"), only_dlbridge)
    env = {"DLBRIDGE_LIBTVM_FFI": LIBTVM_FFI}
    run_alone(exercise(theirs_path, LIBTVM_FFI), only_dlbridge, env=env)


def test_tvm_ffi_can_be_imported_afterwards(theirs_path):
    run_python(f"""
        import sys, dlbridge
        sys.modules.update(torch=None)
        ours = dlbridge.load_module({str(theirs_path)!r})
        import tvm_ffi
        assert tvm_ffi.load_module({str(theirs_path)!r}).add(1, 2) == ours.add(1, 2) == 3
    """)


def test_a_rust_host(rust_host, theirs_path):
    run(rust_host, "theirs", theirs_path, env={"VIRTUAL_ENV": sys.prefix, "PATH": ""})
    nowhere = {"VIRTUAL_ENV": "", "CONDA_PREFIX": "", "PATH": ""}
    run(rust_host, "theirs", theirs_path, LIBTVM_FFI, env=nowhere)
    with pytest.raises(AssertionError, match="pip install apache-tvm-ffi"):
        run(rust_host, "theirs", theirs_path, env=nowhere)


def prefix_with(directory, library):
    """A Python installation whose tvm_ffi package holds `library` as its libtvm_ffi."""
    lib = directory / "lib/python3.99/site-packages/tvm_ffi/lib"
    lib.mkdir(parents=True)
    (lib / "libtvm_ffi.so").symlink_to(library)
    (directory / "bin").mkdir()
    (directory / "bin/python3").touch()
    return directory


def test_a_rust_host_looks_for_libtvm_ffi_in_the_stated_order(rust_host, theirs_path, tmp_path):
    impostor = c_library(tmp_path / "impostor.so", "")
    good, bad = prefix_with(tmp_path / "good", LIBTVM_FFI), prefix_with(tmp_path / "bad", impostor)
    places = {
        "DLBRIDGE_LIBTVM_FFI": (LIBTVM_FFI, impostor),
        "VIRTUAL_ENV": (good, bad),
        "CONDA_PREFIX": (good, bad),
        "PATH": (f"{tmp_path}:{good}/bin:{bad}/bin", f"{bad}/bin:{good}/bin"),
    }
    env = dict.fromkeys(places, "")
    for name, (right, wrong) in reversed(places.items()):
        run(rust_host, "theirs", theirs_path, env=env | {name: right})
        env[name] = wrong
        with pytest.raises(AssertionError, match="not libtvm_ffi"):
            run(rust_host, "theirs", theirs_path, env=env)
    relative = dict.fromkeys(places, "") | {"CONDA_PREFIX": os.path.relpath(good, ROOT)}
    with pytest.raises(AssertionError, match="was not found"):
        run(rust_host, "theirs", theirs_path, env=relative)


def test_libtvm_ffi_is_found_by_the_systems_loader(theirs_path, only_dlbridge, tmp_path):
    folder = LIBTVM_FFI.parent
    run_alone(exercise(theirs_path, LIBTVM_FFI), only_dlbridge, env={"LD_LIBRARY_PATH": folder})
    flags = "-shared", "-fPIC", f"-Wl,-rpath,{folder}"
    with_rpath = against_tvm_ffi("theirs.cc", tmp_path / "rpath.so", folder.parent, *flags)
    run_alone(exercise(with_rpath, LIBTVM_FFI), only_dlbridge)


def test_a_rust_host_uses_reflected_classes(rust_host):
    testing = LIBTVM_FFI.with_name("libtvm_ffi_testing.so")
    run(rust_host, "classes", testing, env={"VIRTUAL_ENV": sys.prefix})


@pytest.mark.parametrize("release", OLDER_RELEASES)
def test_an_older_release(release, tmp_path, only_dlbridge):
    install(f"apache-tvm-ffi=={release}", tmp_path)
    older = tmp_path / "tvm_ffi"
    path = against_tvm_ffi("theirs.cc", tmp_path / "theirs.so", older, "-shared", "-fPIC")
    run_alone(exercise(path, older / "lib/libtvm_ffi.so"), only_dlbridge, tmp_path)
    # What was built for it must go on working when the runtime is upgraded.
    run_alone(exercise(path, LIBTVM_FFI, f"libtvm_ffi={str(LIBTVM_FFI)!r}"), only_dlbridge)
    run_python(
        f"""
        import sys, numpy, dlbridge_probe as probe
        sys.modules.update(torch=None)
        import tvm_ffi
        assert tvm_ffi.__version__ == {release!r}
        ours = tvm_ffi.load_module(probe.PLUGIN_PATH)
        assert ours.apply_on_thread(ours.sum_f32, numpy.ones(3, "f4")) == 3
        assert ours.get_function_doc("greet") == probe.greet.__doc__
        try:
            ours.fail("KeyError", "ours")
        except KeyError:
            sys.exit()
        sys.exit("nothing was raised")
        """,
        env={"PYTHONPATH": str(tmp_path)},
    )


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    """TVM's runtime gives `flip` a workspace and `square` threads. `add_one` needs no runtime."""
    directory = tmp_path_factory.mktemp("kernels")
    code = f"""if True:
        import sys
        sys.modules.update(torch=None)
        import tvm
        from tvm import te
        n = te.var("n")
        x = te.placeholder((n,), "float32")
        doubled = te.compute((n,), lambda i: x[i] * 2)
        rules = dict(
            add_one=lambda i: x[i] + 1,
            flip=lambda i: doubled[n - 1 - i],
            square=lambda i: x[i] * x[i],
        )
        for name, rule in rules.items():
            function = te.create_prim_func([x, te.compute((n,), rule, name="out")])
            module = tvm.IRModule({{name: function.with_attr("global_symbol", name)}})
            if name == "square":
                schedule = tvm.s_tir.Schedule(module)
                schedule.parallel(*schedule.get_loops(schedule.get_sblock("out", name)))
                module = schedule.mod
            tvm.compile(module, target="llvm").export_library({str(directory)!r} + f"/{{name}}.so")
    """
    run(sys.executable, "-c", code)
    return directory


@pytest.mark.parametrize(("name", "expected"), [("add_one", [2, 3]), ("flip", [4, 2])])
def test_a_kernel_that_tvm_compiled(kernels, name, expected):
    run_python(f"""
        import sys, dlbridge, numpy as np
        kernel = dlbridge.load_module({str(kernels / f"{name}.so")!r}).{name}
        x, out = np.float32([1, 2]), np.zeros(2, "f4")
        kernel(x, out)
        assert out.tolist() == {expected}
        assert not {{"tvm", "tvm_ffi", "torch"}} & set(sys.modules)
        try:
            kernel(x, np.zeros(2, "i4"))
        except TypeError as error:
            sys.exit(0 if "float32" in str(error) else str(error))
        sys.exit("nothing was raised")
    """)


def test_a_parallel_kernel_runs_on_tvms_threads(kernels):
    code = f"""
        import os, sys, dlbridge, numpy as np
        square = dlbridge.load_module({str(kernels / "square.so")!r}).square
        x, out = np.arange(4001, dtype="f4"), np.zeros(4001, "f4")
        before = len(os.listdir("/proc/self/task"))
        square(x, out)
        assert (out == x * x).all() and len(os.listdir("/proc/self/task")) > before
        assert not {{"tvm", "tvm_ffi"}} & set(sys.modules)
    """
    # On a busy machine, an idle worker's spinning holds the exit up for minutes.
    pool = {"TVM_NUM_THREADS": "2", "TVM_BIND_THREADS": "0", "TVM_THREAD_POOL_SPIN_COUNT": "0"}
    run_python(code, env=pool)


def test_a_kernel_in_a_rust_host(kernels, rust_host):
    run(rust_host, "kernel", kernels / "flip.so", env={"VIRTUAL_ENV": sys.prefix})


def test_a_kernel_without_its_runtime_says_what_to_install(kernels, only_dlbridge):
    code = f"""
        import dlbridge
        dlbridge.load_module({str(kernels / "flip.so")!r}, libtvm_ffi={str(LIBTVM_FFI)!r})
    """
    with pytest.raises(AssertionError, match=r"ImportError: .*`pip install apache-tvm`"):
        run_alone(code, only_dlbridge)
