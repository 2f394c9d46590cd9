"""Random programs that hold, view, call back and drop, and change tensors in every way there is.

Each read is compared with a model. `scripts/sanitize` also runs this under AddressSanitizer.
"""

import contextlib
import ctypes
import functools
import gc
import os
import random
import warnings

import dlbridge
import dlbridge_probe as probe
import numpy as np
import pytest
import torch

STEPS = 10 * int(os.environ.get("DLBRIDGE_FUZZ_CASES", 300))
SEED = int(os.environ.get("DLBRIDGE_FUZZ_SEED", 0))
SIDE = 8


def is_in_place(name):
    return name.endswith("_") and not name.startswith("_")


def methods(cls, names, get=lambda x: x):
    """Calls a method with the first list of arguments that it takes."""

    def change(name):
        def call(x, candidates):
            for arguments in candidates:
                with contextlib.suppress(Exception):
                    return getattr(get(x), name)(*arguments)

        return call

    return {f"{cls.__name__}.{name}": change(name) for name in names}


def convert_module(x, _):
    module = torch.nn.Module()
    module.register_buffer("weight", x)
    module.double()


OPERATORS = [f"__i{name}__" for name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]]
TORCH = {
    **methods(torch.Tensor, filter(is_in_place, dir(torch.Tensor))),
    **methods(torch.Tensor, [*OPERATORS, "__setitem__"]),
    **methods(
        torch.UntypedStorage,
        filter(is_in_place, dir(torch.UntypedStorage)),
        torch.Tensor.untyped_storage,
    ),
}
TORCH_MOVES = {
    "data =": lambda x, _: setattr(x, "data", torch.zeros(SIDE, SIDE)),
    "out=": lambda x, _: torch.zeros(9 * SIDE, SIDE, out=x.resize_(0)),
    "swap_tensors": lambda x, _: torch.utils.swap_tensors(x, torch.zeros(SIDE, SIDE)),
    "module.double": convert_module,
    "__setstate__": lambda x, _: x.__setstate__((torch.zeros(3).untyped_storage(), 0, (3,), (1,))),
    "grow": lambda x, _: x.resize_(9 * x.numel() % 5000 + 1),
    **{name: TORCH[name] for name in ("Tensor.share_memory_", "Tensor.set_")},
}
NUMPY = {
    **methods(np.ndarray, [*OPERATORS, "__imatmul__", "__setitem__"]),
    **methods(
        np.ndarray,
        ["byteswap", "fill", "partition", "put", "resize", "setfield", "setflags", "sort"],
    ),
    "shape =": lambda x, _: setattr(x, "shape", -1),
    "dtype =": lambda x, _: setattr(x, "dtype", np.int32),
    "flat =": lambda x, _: setattr(x, "flat", 3),
    "real =": lambda x, _: setattr(x, "real", 4),
    "out=": lambda x, _: np.add(x, 1, out=x),
}
NUMPY_MOVES = {
    "resize": lambda x, _: x.resize(9 * x.size % 5000 + 1, refcheck=False),
    "__setstate__": lambda x, _: x.__setstate__(np.zeros(SIDE, "f").__reduce__()[2]),
}


def candidates(x):
    like = torch.ones if isinstance(x, torch.Tensor) else np.ones
    square, index = like((SIDE, SIDE)), like(1, dtype=torch.int64 if like is torch.ones else int)
    return [
        (),
        (1,),
        (0.5,),
        (square,),
        (0, 1),
        (square, square),
        (square > 0, 1.0),
        (0, index, 1.0),
        ((SIDE,), (1,)),
        (lambda *_: 2.0,),
    ]


def memory_of(x):
    if isinstance(x, torch.Tensor):
        storage = x.untyped_storage()
        return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
    return range(x.ctypes.data, x.ctypes.data + x.nbytes)


def bits(elements):
    """Comparable although there are NaNs, whose payload does not survive a Python float."""
    return np.nan_to_num(np.asarray(elements, "f"), nan=-123).tobytes()


class Model:
    """What Rust must read: the tensor's bytes while it has them, and then their last values."""

    def __init__(self, x):
        self.x, self.address, self.size = x, memory_of(x).start, len(memory_of(x))
        self.is_left = False
        self.follow()

    def follow(self):
        self.is_left |= self.address not in memory_of(self.x)
        if not self.is_left:
            self.expected = bits(np.frombuffer(ctypes.string_at(self.address, self.size), "f"))


class Program:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.held, self.viewed, self.litter = [], [], []
        self.unused = [
            *((torch, it) for it in TORCH.values()),
            *((np, it) for it in NUMPY.values()),
        ]
        self.random.shuffle(self.unused)
        self.reads_of_left_memory = 0

    def models(self):
        return [model for model, _ in self.held] + self.viewed

    def new_tensor(self):
        values = np.float32([[self.random.random()] * SIDE] * SIDE)
        shared = lambda x: torch.tensor(x).share_memory_()  # noqa: E731
        return self.random.choice([np.array, np.array, torch.tensor, torch.from_numpy, shared])(
            values
        )

    def check(self, model, elements):
        assert bits(elements) == model.expected
        self.reads_of_left_memory += model.is_left

    def hold(self):
        x = self.new_tensor()
        readers = (
            lambda: probe.Held(x).read,
            lambda: probe.keep_view(x),
            lambda: functools.partial(probe.elements_f32, dlbridge.from_dlpack(x)),
            lambda: np.from_dlpack(dlbridge.from_dlpack(x)).ravel().tolist,
        )
        self.held.append((Model(x), self.random.choice(readers)()))

    def view(self):
        if len(self.viewed) == 3:
            return
        x = self.new_tensor()
        self.viewed.append(Model(x))
        around = self.random.choice(
            [
                probe.read_around,
                probe.read_around_thread,
                lambda x, f: probe.read_around_nested([x], f),
            ]
        )
        elements = around(x, lambda: self.run(self.random.randrange(6)))
        self.check(self.viewed.pop(), elements)

    def change(self):
        if not self.models():
            return
        model = self.random.choice(self.models())
        x = model.x
        is_torch = isinstance(x, torch.Tensor)
        # torch itself crashes on a tensor that outgrows its storage, and on growing a shared one.
        if is_torch and (4 * x.numel() > len(memory_of(x)) or (model.is_left and x.is_shared())):
            return
        if self.unused and (self.unused[-1][0] is torch) == is_torch:
            change = self.unused.pop()[1]
        else:
            tables = (TORCH, TORCH_MOVES) if is_torch else (NUMPY, NUMPY_MOVES)
            change = self.random.choice(list(self.random.choice(tables).values()))
        with contextlib.suppress(Exception), torch.no_grad():
            change(x, candidates(x))
        for model in self.models():
            model.follow()
        self.litter = [torch.full((SIDE, SIDE), 7.0), np.full((SIDE, SIDE), 7, "f")]

    def read(self):
        if self.held:
            model, read = self.random.choice(self.held)
            self.check(model, read())

    def drop(self):
        while len(self.held) > self.random.randrange(8):
            self.held.pop(self.random.randrange(len(self.held)))
        if self.random.random() < 0.1:
            gc.collect(0)

    def run(self, steps):
        actions = [self.hold, self.view, self.change, self.read, self.drop]
        for action in self.random.choices(actions, [2, 1, 5, 3, 1], k=steps):
            action()


@pytest.mark.parametrize("seed", [SEED, SEED + 1])
def test_rust_reads_what_the_model_says(seed):
    program = Program(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program.run(STEPS)
        while program.unused:
            program.run(100)
    assert program.reads_of_left_memory > STEPS // 100
