"""The same Rust library, in hosts that are not dlbridge."""

import sys

import dlbridge_probe as probe
import tvm_ffi
from libraries.toolchain import HERE, ROOT, against_tvm_ffi, cargo_env, package, run
from support import run_python


def test_tvm_ffi_reads_docs_and_metadata():
    library = tvm_ffi.load_module(probe.PLUGIN_PATH)
    assert library.get_function_doc("greet") == probe.greet.__doc__
    assert library.get_function_metadata("greet")["signature"] == probe.greet.__text_signature__

    def schema(name):
        text = library.get_function_metadata(name)["type_schema"]
        return str(tvm_ffi.core.TypeSchema.from_json_str(text))

    assert schema("greet") == "Callable[[str, str, int], str]"
    assert schema("axpy") == "Callable[[float, Tensor, Tensor], None]"
    assert schema("optional_tensor") == "Callable[[Tensor | None], Tensor | None]"
    assert schema("percent_of") == "Callable[[Array[int]], str | None]"
    assert schema("apply") == "Callable[..., Any]"
    assert schema("layout_of").startswith("Callable[[Tensor], tuple[str, ")


def test_both_loaders_share_a_library_that_tvm_ffi_used_first():
    run_python("""
        import sys, dlbridge, dlbridge_probe as probe
        sys.modules.update(torch=None)
        import tvm_ffi
        theirs = tvm_ffi.load_module(probe.PLUGIN_PATH)
        adder = theirs.make_adder(1)
        theirs.store("kept")
        assert (dlbridge.load_module(probe.PLUGIN_PATH).stored(), adder(1)) == ("kept", 2)
    """)


def test_a_c_program_with_only_dlopen(tmp_path):
    flags = "-std=c11", "-Wall", "-Wextra", "-Werror", f"-I{ROOT}/include"
    run("cc", *flags, HERE / "host.c", "-o", tmp_path / "host", "-ldl")
    assert run(tmp_path / "host", probe.PLUGIN_PATH).splitlines() == [
        *("hi, a", "hi, a long name", "42"),
        *("KeyError", "from C", "from C"),
        *("PanicError", "the probe panicked"),
    ]


def test_a_cpp_program_on_the_tvm_ffi_headers(tmp_path):
    flags = f"-I{ROOT}/include", f"-Wl,-rpath,{package('tvm_ffi')}/lib"
    host = against_tvm_ffi("host.cc", tmp_path / "host", package("tvm_ffi"), *flags)
    assert run(host, probe.PLUGIN_PATH).splitlines() == ["6", "42", "Panics.", "KeyError: a reason"]


def test_jax_runs_it_under_jit():
    run_python(
        """
        import sys, dlbridge_probe as probe
        sys.modules.update(torch=None)
        import jax, jax_tvm_ffi, tvm_ffi
        kernel = tvm_ffi.load_module(probe.PLUGIN_PATH).double_into
        jax_tvm_ffi.register_ffi_target("double", kernel, platform="cpu")

        @jax.jit
        def f(x):
            return jax.ffi.ffi_call("double", jax.ShapeDtypeStruct(x.shape, x.dtype))(x + 1) + 1

        assert f(jax.numpy.arange(3.0)).tolist() == [3, 5, 7]
        try:
            f(jax.numpy.arange(3)).block_until_ready()
        except Exception as error:
            sys.exit(0 if "argument 'x'" in str(error) else str(error))
        sys.exit("an int32 tensor was accepted")
        """,
        timeout=180,
    )


def test_the_kernel_example_says_the_same_in_three_languages():
    output = run(ROOT / "examples/kernel/run.sh", env=cargo_env(PYTHON=sys.executable))
    lines = "0.20 [0.20, 1.40]", "ValueError: x has 2 elements, but out has 1"
    assert output.splitlines() == [
        f"{host}: {line}" for host in ("Python", "Rust", "C") for line in lines
    ]


def test_a_library_that_was_called_outlives_dlclose(tmp_path):
    # The call is on a thread that ends, since a live thread's destructors would pin it too.
    source = tmp_path / "close.c"
    source.write_text("""
        #include <dlfcn.h>
        #include <pthread.h>
        static void *call(void *library) {
            long long result[2] = {0, 0};
            int (*function)(void *, void *, int, void *) = dlsym(library, "__tvm_ffi_new_list");
            return (void *)(long)function(0, 0, 0, result);
        }
        int main(int count, char **arguments) {
            void *library = dlopen(arguments[1], RTLD_NOW), *failed;
            pthread_t thread;
            pthread_create(&thread, 0, call, library);
            pthread_join(thread, &failed);
            dlclose(library);
            return failed || !dlopen(arguments[1], RTLD_NOW | RTLD_NOLOAD);
        }
    """)
    run("cc", source, "-o", tmp_path / "close", "-ldl", "-pthread")
    run(tmp_path / "close", probe.PLUGIN_PATH)
