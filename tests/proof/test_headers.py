"""What the fast routes assume of CPython, NumPy and torch, against the installed headers.

`crates/dlbridge-abi/tests/headers.rs` does the same for DLPack and the call ABI.
"""

import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import dlbridge_probe as probe
import numpy as np
import pytest
import torch

PYTHON = sysconfig.get_path("include")
AFTER_HEAD = "offsetof({}, {}) == sizeof(PyObject) + {}"


def complaints(headers, facts, *folders):
    """What the compiler says against `facts`."""
    lines = ["#define NPY_TARGET_VERSION NPY_1_22_API_VERSION"]
    lines += [f"#include <{header}>" for header in ["Python.h", "stddef.h", *headers]]
    lines += [f'static_assert({fact}, "{fact}");' for fact in facts]
    command = ["c++", "-std=c++20", "-fsyntax-only", "-xc++", "-"]
    command += ["-fno-access-control", "-Wno-invalid-offsetof"]
    command += [f"-I{path}" for path in (PYTHON, *folders)]
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    return done.stderr if done.returncode else ""


def test_a_false_fact_is_noticed():
    assert "sizeof(PyObject) == 1" in complaints([], ["sizeof(PyObject) == 1"])


def test_cpython():
    facts = ["sizeof(((PyTypeObject *)0)->tp_version_tag) == 4"]
    if sys.version_info >= (3, 12):
        facts += [
            AFTER_HEAD.format("PyLongObject", "long_value.lv_tag", 0),
            AFTER_HEAD.format("PyLongObject", "long_value.ob_digit", 8),
            "sizeof(digit) == 4 && _PyLong_NON_SIZE_BITS == 3 && _PyLong_SIGN_MASK == 3",
        ]
    assert not complaints([], facts)
    edges = [sign * (2**bits + off) for sign in (1, -1) for bits in (0, 15, 30) for off in (-1, 0)]
    assert [probe.as_i64(edge) for edge in edges] == probe.as_ints(edges) == edges


def test_numpy():
    array = ["data", "nd", "dimensions", "strides", "base", "descr", "flags"]
    array += ["weakreflist", "_buffer_info", "mem_handler"]
    descriptor = {"typeobj": 0, "kind": 8, "type": 9, "byteorder": 10, "type_num": 12}
    numbered = "BOOL BYTE UBYTE SHORT USHORT INT UINT LONG ULONG LONGLONG ULONGLONG FLOAT DOUBLE"
    numbers = {name: number for number, name in enumerate(numbered.split())}
    numbers |= {"CFLOAT": 14, "CDOUBLE": 15, "HALF": 23}
    flags = {"C_CONTIGUOUS": 1, "F_CONTIGUOUS": 2, "ALIGNED": 0x100, "WRITEABLE": 0x400}
    flags["OWNDATA"] = 4
    allocator = "ctx", "malloc", "calloc", "realloc", "free"
    facts = [
        *(AFTER_HEAD.format("PyArrayObject_fields", it, 8 * at) for at, it in enumerate(array)),
        *(AFTER_HEAD.format("PyArray_Descr", it, at) for it, at in descriptor.items()),
        *(f"NPY_{name} == {number}" for name, number in numbers.items()),
        *(f"NPY_ARRAY_{name} == {bit}" for name, bit in flags.items()),
        "offsetof(PyDataMem_Handler, version) == 127 && sizeof(PyDataMem_Handler) == 168",
        *(f"offsetof(PyDataMemAllocator, {it}) == {8 * at}" for at, it in enumerate(allocator)),
        "NPY_ABI_VERSION >> 24 <= 2 && NPY_MAXDIMS <= 64 && sizeof(npy_intp) == 8",
    ]
    assert not complaints(["numpy/ndarraytypes.h"], facts, np.get_include())

    table = Path(np.get_include(), "numpy/__multiarray_api.h").read_text().replace("\\\n", "")
    places = dict(re.findall(r"#define PyArray_(\w+) .*PyArray_API\[(\d+)\]", table))
    used = "GetNDArrayCVersion", "DescrFromType", "NewFromDescr", "SetBaseObject"
    assert [places[name] for name in used] == ["0", "45", "94", "282"]


def test_torchs_storage_and_version_counter():
    offsets = {
        "StorageImpl": {"data_ptr_": 16, "size_bytes_": 48, "resizable_": 57},
        "DataPtr": {"device_": 24},
        "TensorImpl": {"storage_": 16, "version_counter_": 40},
        "VariableVersion::VersionCounter": {"version_": 16},
    }
    facts = [
        f"offsetof(c10::{struct}, {field}) == {offset}"
        for struct, fields in offsets.items()
        for field, offset in fields.items()
    ]
    include = Path(torch.__file__).parent / "include"
    assert not complaints(["c10/core/TensorImpl.h"], facts, include)


def test_torch():
    include = Path(torch.__file__).parent / "include"
    stable = include / "torch/csrc/stable/c/shim.h"
    if not stable.exists() or "torch_is_neg" not in stable.read_text():
        pytest.skip("this torch lacks the functions, so the route is not taken")
    getters = {
        "bool": "torch_has_storage torch_is_conj torch_is_neg",
        "int32_t": "aoti_torch_get_device_type aoti_torch_get_dtype",
        "int64_t": "aoti_torch_get_dim aoti_torch_get_storage_offset aoti_torch_get_storage_size",
        "int64_t *": "aoti_torch_get_sizes aoti_torch_get_strides",
        "void *": "aoti_torch_get_data_ptr",
    }
    types = {"aoti_torch_grad_mode_is_enabled": "bool()", "aoti_torch_dtype_bool": "int32_t()"}
    for answer, names in getters.items():
        types |= dict.fromkeys(names.split(), f"int32_t(AtenTensorHandle, {answer} *)")
    facts = [f"std::is_same_v<decltype({it}), {types[it]}>" for it in types]
    fields = {"autograd_meta_": 24, "extra_meta_": 32, "sizes_and_strides_": 56, "numel_": 152}
    fields |= {"storage_offset_": 144, "data_type_": 160, "key_set_": 168}
    facts += [f"offsetof(c10::TensorImpl, {field}) == {at}" for field, at in fields.items()]
    facts += [
        "sizeof(c10::TensorImpl) == 176 && sizeof(c10::StorageImpl) == 96",
        "offsetof(c10::StorageImpl, warn_deprecated_on_mutable_data_ptr_) == 63",
        "C10_SIZES_AND_STRIDES_MAX_INLINE_SIZE == 5",
    ]
    assert not complaints(["type_traits", stable, "c10/core/TensorImpl.h"], facts, include)

    variable = (include / "torch/csrc/autograd/python_variable.h").read_text()
    assert re.search(
        r"struct THPVariable {\s+PyObject_HEAD;?\s+(//.*\s+)*at::Tensor cdata;", variable
    )
    assert "\n  bool requires_grad() const;" in (include / "c10/core/TensorImpl.h").read_text()
