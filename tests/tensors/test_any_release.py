"""What holds of JAX, TensorFlow and Arrow in old releases too, which may lack much of the rest."""

import dlbridge
import dlbridge_probe as probe
import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
from dlbridge._cli import doctor
from tensors.kinds import KINDS, floats, frozen, native

IMMUTABLE = "jax", "tensorflow", "arrow array"
LAYOUTS = {
    "C order": lambda: floats(2, 3),
    "read-only": lambda: frozen(floats(2, 3)),
    "Fortran order": lambda: floats(2, 3).T,
    "permuted": lambda: floats(2, 3, 4).transpose(0, 2, 1),
    "gaps": lambda: floats(2, 6)[:, ::2],
    "reversed": lambda: floats(17)[::-1],
}


@pytest.mark.parametrize("name", IMMUTABLE)
def test_an_immutable_tensor_is_read_and_never_written(name):
    x = KINDS[name].make(floats(3))
    with pytest.raises(TypeError, match=r"writable .* read-only"):
        probe.fill_f32(x, 7)
    assert dlbridge.from_dlpack(x).read_only
    assert probe.elements_f32(x) == [0, 1, 2]


def test_an_arrow_tensor_is_as_writable_as_it_says():
    immutable = pa.Tensor.from_numpy(frozen(floats(2, 3).T))
    assert dlbridge.from_dlpack(immutable).read_only
    assert probe.elements_f32(immutable) == [0, 3, 1, 4, 2, 5]
    assert not dlbridge.from_dlpack(pa.Tensor.from_numpy(floats(3))).read_only


@pytest.mark.parametrize("name", ["jax", "tensorflow", "pyarrow"])
def test_doctor_finds_no_fault(name, capsys):
    doctor.try_out(name)
    assert "route" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["jax", "tensorflow"])
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float16, ml_dtypes.bfloat16, np.complex64])
def test_a_dtype_comes_in_with_its_bits(name, dtype):
    array = np.array([0, 1, 4]).astype(dtype)
    x = KINDS[name].make(array)
    assert (probe.layout_of(x)[0], bytes(probe.bytes_of(x))) == (array.dtype.name, array.tobytes())


@pytest.mark.parametrize("name", ["jax", "tensorflow"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_result_has_the_callers_class_and_its_own_values(name, layout):
    kind, array = KINDS[name], LAYOUTS[layout]()
    result = probe.in_kind_of(kind.make(floats(1)), native(array))
    assert isinstance(result, kind.cls)
    assert np.asarray(result + 0).tolist() == array.tolist()
    assert probe.elements_f32(result) == array.ravel().tolist()


@pytest.mark.parametrize("name", ["arrow array", "arrow tensor"])
def test_arrow_gets_its_own_class_if_it_can_make_one(name):
    kind = KINDS[name]
    result, _ = probe.arange_like(kind.make(floats(3)))
    assert isinstance(result, kind.cls if hasattr(pa.Array, "from_dlpack") else dlbridge.Tensor)
    assert probe.elements_f32(result) == [0, 1, 2]
