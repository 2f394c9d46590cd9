"""The ops of these tests. Each is defined once, for every framework."""

import dlbridge
import dlbridge_probe as probe
from dlbridge import Spec


def same(x):
    return x


double = dlbridge.op(
    probe.double_into, out=lambda x: x, backward=lambda inputs, output, grad: (2 * grad,)
)
scale = dlbridge.op(probe.scale_into, same, lambda inputs, y, grad, by=2.0: (scale(grad, by=by),))
square = dlbridge.op(probe.square_into, same, lambda inputs, y, grad: (2 * inputs[0] * grad,))
square_by_output = dlbridge.op(
    probe.square_into, same, lambda inputs, y, grad: (2 * y / inputs[0] * grad,)
)
rotate = dlbridge.op(probe.rotate_into, same, lambda inputs, y, grad: (grad * -1j,))
no_backward = dlbridge.op(probe.scale_into, same)
product_and_sum = dlbridge.op(
    probe.product_and_sum_into,
    out=lambda x, y: (x, x),
    backward=lambda inputs, outputs, grads: tuple(grads[0] * x + grads[1] for x in inputs[::-1]),
)
row_sums = dlbridge.op(
    probe.row_sums_into,
    out=lambda x: Spec(x.dtype, x.shape[:-1]),
    backward=lambda inputs, y, grad: (grad[:, None] + 0 * inputs[0],),
)
argmax = dlbridge.op(probe.argmax_into, out=lambda x: Spec("int32", ()))
copy = dlbridge.op(probe.copy_owned_into, same)
describe = dlbridge.op(probe.describe_into, out=lambda x: Spec("uint8", [80]))
fail = dlbridge.op(probe.fail_into, same)
step = dlbridge.op(probe.step_in_place, lambda weight, gradient: (), mutates=[0])
step_and_square = dlbridge.op(probe.step_in_place, lambda weight, gradient: weight, mutates=[0])

# Their outputs follow from their signatures.
cdist = dlbridge.op(probe.cdist_into)
peak = dlbridge.op(probe.peak_into)
relay = dlbridge.op(probe.relay_into)
tally = dlbridge.op(probe.tally_into, mutates=[0])
twice = dlbridge.op(probe.twice_into, backward=lambda inputs, y, grad: (2 * grad,), saves="none")
weigh = dlbridge.op(
    probe.weigh_into,
    backward=lambda inputs, y, grad, by=1.0: (
        weigh(grad, inputs[1], by=by),
        by * (grad * inputs[0]).reshape(-1, grad.shape[-1]).sum(0),
    ),
)


def text_of(described):
    return bytes(described.tolist()).decode().strip()
