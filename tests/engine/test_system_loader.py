"""Looking for libtvm_ffi never waits for a thread that is listing the loaded libraries."""

import sys
from pathlib import Path

import pytest
from support import run_python

USES = {
    "registry": "assert dlbridge.list_global_funcs() == []",
    "registering": "dlbridge.register_global_func('f', int)",
    "GPU tensor": "assert probe.cuda_view(Source(device=(2, 0), data=64).capsule())[0] == 64",
    "stream": "assert probe.stream_on('cuda:0') == 0",
}


@pytest.mark.skipif(sys.platform != "linux", reason="dl_iterate_phdr")
@pytest.mark.parametrize("use", USES)
def test_a_python_callback_of_dl_iterate_phdr_blocks_nobody(use):
    """threadpoolctl lists libraries this way. glibc holds a lock until the callback returns."""
    run_python(
        f"""
        import ctypes, threading, dlbridge, dlbridge_probe as probe
        from tensors.handmade import Source
        inside, done = threading.Event(), threading.Event()

        @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
        def visit(*_):
            inside.set()
            return done.wait()

        lister = threading.Thread(target=ctypes.CDLL(None).dl_iterate_phdr, args=(visit, None))
        lister.start()
        inside.wait()
        {USES[use]}
        done.set()
        lister.join()
        """,
        env={"PYTHONPATH": str(Path(__file__).parents[1])},
        timeout=20,
    )
