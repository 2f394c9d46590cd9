"""An array with a mask is refused, since Rust would read the masked elements as numbers."""

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pyarrow as pa
import pytest
import torch
from astropy import table, units
from astropy.utils.masked import Masked

DATA, MASK = np.array([1, 2, -999], np.float32), np.array([False, False, True])


class Derived(np.ma.MaskedArray):
    pass


class Homemade(np.ndarray):
    """Only its instances have a mask."""


class Overriding(Homemade):
    def __dlpack__(self, **keywords):
        return super().__dlpack__(**keywords)


class HomemadeTensor(torch.Tensor):
    pass


def with_mask(array, mask=MASK):
    array.mask = mask
    return array


def arrow_rows(rows):
    storage = pa.array(rows, pa.list_(pa.float32(), 2))
    kind = pa.fixed_shape_tensor(pa.float32(), [2])
    return pa.FixedShapeTensorArray.from_storage(kind, storage)


MASKED = {
    "numpy": lambda: np.ma.MaskedArray(DATA, MASK),
    "numpy subclass": lambda: Derived(DATA, MASK),
    "astropy": lambda: Masked(DATA, MASK),
    "astropy quantity": lambda: Masked(DATA * units.m, MASK),
    "astropy column": lambda: table.MaskedColumn(DATA, mask=MASK),
    "homemade": lambda: with_mask(DATA.view(Homemade)),
    "homemade with __dlpack__": lambda: with_mask(DATA.view(Overriding)),
    "torch": lambda: torch.masked.masked_tensor(torch.tensor(DATA), torch.tensor(~MASK)),
    "torch subclass": lambda: with_mask(torch.tensor(DATA).as_subclass(HomemadeTensor)),
    "arrow rows": lambda: arrow_rows([[1, None], [3, 4]]),
}

WAYS_IN = {
    "view": probe.sum_f32,
    "converted": probe.converted_f32,
    "plain function": probe.plain_sum,
    "value": probe.echo,
    "in a list": lambda x: probe.echo([x]),
    "from_dlpack": dlbridge.from_dlpack,
    "callback's result": lambda x: probe.fetch_tensors(lambda: x, 1),
    "py_func's result": lambda x: dlbridge.py_func(lambda: x, dlbridge.Spec("float32", None))(),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
@pytest.mark.parametrize("way", WAYS_IN)
@pytest.mark.parametrize("kind", MASKED)
def test_a_mask_is_refused(kind, way):
    with pytest.raises(TypeError, match=r"mask would be lost|has nulls"):
        WAYS_IN[way](MASKED[kind]())


class WithMethod(np.ndarray):
    def mask(self, condition):
        raise NotImplementedError


@pytest.mark.parametrize(
    "make",
    [
        lambda: DATA * units.m,
        lambda: Masked(DATA, MASK).unmasked,
        lambda: DATA.view(WithMethod),
        lambda: with_mask(DATA.view(Homemade), None),
        lambda: with_mask(torch.nn.Parameter(torch.tensor(DATA), requires_grad=False)),
        lambda: arrow_rows([[None, 5], [3, -999]])[1:],
    ],
)
def test_what_only_resembles_a_masked_array_is_taken(make):
    assert probe.sum_f32(make()) == -996
