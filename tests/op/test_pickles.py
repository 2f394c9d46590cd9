"""An op as a pickle. tests/pickling sends ops to real workers."""

import copy
import gc
import pickle
import threading
import weakref

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
import torch
from op import ops


def sent_away(make):
    """The pickle of an op that this process no longer has."""
    op = make()
    data, reference = pickle.dumps(op), weakref.ref(op)
    del op
    gc.collect()
    assert reference() is None
    return data


def test_a_backward_may_use_its_own_op_and_others():
    def make():
        negate = dlbridge.op(lambda x, out: np.negative(x, np.from_dlpack(out)).size, lambda x: x)

        def backward(inputs, y, grad, *, by=2.0):
            return (-negate(scale(grad, by=by)),)

        scale = dlbridge.op(probe.scale_into, lambda x: x, backward)
        return scale

    x = torch.ones(2, requires_grad=True)
    pickle.loads(sent_away(make))(x, by=3.0).sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_a_process_has_one_of_each_op():
    assert pickle.loads(pickle.dumps(ops.double)) is copy.deepcopy(ops.double) is ops.double
    data = sent_away(lambda: dlbridge.op(probe.double_into, lambda x: x))
    first = pickle.loads(data)
    assert pickle.loads(data) is first


def test_what_cannot_travel_is_named():
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"cannot pickle .*lock"):
        pickle.dumps(dlbridge.op(probe.double_into, lambda x: lock and x))
    with pytest.raises(TypeError, match="native code made it at run time"):
        pickle.dumps(dlbridge.op(probe.make_adder(1), ops.same))
