"""Tensors in plain `#[pyfunction]`s."""

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
import torch
from tensors.handmade import LEGACY, VERSIONED, name_of
from tensors.kinds import KINDS, OLD_TORCH, floats, frozen, skip_if


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_view_reads_every_kind_and_answers_in_it(kind):
    x = kind.make(floats(3))
    result = probe.plain_negated(x)
    assert isinstance(result, kind.cls)
    assert (probe.plain_sum(x), kind.to_numpy(result).tolist()) == (3, [0, -1, -2])


@pytest.mark.parametrize("out", [np.zeros(6, "f")[::-2], torch.zeros(3)])
def test_a_mutable_view_writes_in_place(out):
    probe.plain_double_into(floats(3), out)
    assert out.tolist() == [0, 2, 4]


def test_a_refusal_has_the_usual_words():
    with pytest.raises(TypeError) as caught:
        probe.plain_double_into(floats(3), frozen(floats(3)))
    assert str(caught.value) == (
        "the value must be a writable float32 tensor on the CPU, "
        "got numpy.ndarray read-only float32[3]; pass a writable tensor"
    )


def test_no_tensor_is_none():
    assert probe.plain_echo(None) is None
    assert probe.optional_tensor(None) is None


def test_without_a_kind_a_tensor_is_native():
    x = floats(3)
    for result in probe.plain_as(x, None), *probe.plain_list([x, torch.from_numpy(x)]):
        assert (type(result), result.data_ptr()) == (dlbridge.Tensor, x.ctypes.data)


@pytest.mark.parametrize(("versioned", "name"), [(False, LEGACY), (True, VERSIONED)])
def test_a_capsule_reaches_a_real_consumer(versioned, name):
    skip_if(OLD_TORCH and versioned)
    x = floats(3)
    capsule = probe.plain_capsule(x, versioned)
    assert name_of(capsule) == name
    assert torch.from_dlpack(capsule).data_ptr() == x.ctypes.data


def test_a_legacy_capsule_cannot_be_read_only():
    with pytest.raises(BufferError, match="flags would be lost"):
        probe.plain_capsule(frozen(floats(3)), False)
