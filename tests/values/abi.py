"""The call ABI in ctypes: raw values and another library's objects, built by hand."""

import ctypes as c
import struct

import dlbridge

NONE, INT, BOOL, FLOAT, OPAQUE_PTR, DATA_TYPE, DEVICE, DL_TENSOR_PTR, RAW_STR = range(9)
BYTE_ARRAY_PTR, RVALUE_REF, SMALL_STR, SMALL_BYTES = range(9, 13)
OBJECT, STR, BYTES, ERROR, FUNCTION, SHAPE, TENSOR, ARRAY = range(64, 72)
OPAQUE_PY_OBJECT, LIST, BIG_INT = 74, 75, 78
ONE_STRONG_ONE_WEAK = 1 + (1 << 32)
DELETE_BOTH = 3


class Any(c.Structure):
    _fields_ = (("type_index", c.c_int32), ("small_len", c.c_uint32), ("payload", c.c_int64))


SafeCall = c.CFUNCTYPE(c.c_int, c.c_void_p, c.POINTER(Any), c.c_int32, c.POINTER(Any))
Deleter = c.CFUNCTYPE(None, c.c_void_p, c.c_int)

# Hand-built memory is never freed, so a wrong count fails an assertion instead of crashing.
_kept = []
c.pythonapi.Py_IncRef(c.py_object(_kept))  # wrappers may outlive this module at exit


def place(data):
    """The address of a writable copy of `data`, aligned to 64 bytes."""
    _kept.append(c.create_string_buffer(len(data) + 64))
    address = -(-c.addressof(_kept[-1]) // 64) * 64
    c.memmove(address, data, len(data))
    return address


def entry(prototype, function):
    _kept.append(prototype(function))
    return c.cast(_kept[-1], c.c_void_p).value


def raw(type_index, layout="q", *fields):
    data = struct.pack("=" + layout, *(fields or [0])).ljust(8, b"\0")
    return Any(type_index, 0, struct.unpack("q", data)[0])


def small(type_index, data):
    return Any(type_index, len(data), int.from_bytes(data, "little"))


def byte_array(data):
    return struct.pack("PN", place(data), len(data))


def words(numbers):
    return struct.pack(f"{len(numbers)}q", *numbers)


def count(value):
    """The strong count of the object in a raw value."""
    return c.c_uint32.from_address(value.payload).value


def retain(value):
    if value.type_index >= OBJECT and value.payload:
        c.c_uint64.from_address(value.payload).value += 1
    return value


def release(value):
    if value.type_index >= OBJECT and value.payload:
        counts = c.c_uint64.from_address(value.payload)
        counts.value -= 1
        if count(value) == 0:
            Deleter(c.c_void_p.from_address(value.payload + 16).value)(value.payload, DELETE_BOTH)


def value_of(wrapper):
    """The raw value of a wrapper, borrowed. It follows Python's object header."""
    assert isinstance(wrapper, dlbridge.Object)
    return Any.from_buffer_copy(c.string_at(id(wrapper) + object.__basicsize__, 16))


class Foreign:
    """An object with one strong reference, and a deleter that records its calls."""

    def __init__(self, type_index, cell=b"", owns=()):
        self.deletions = []

        def delete(_, flags):
            self.deletions.append(flags)
            for value in owns:
                release(value)

        header = struct.pack("QiIP", ONE_STRONG_ONE_WEAK, type_index, 0, entry(Deleter, delete))
        self.value = Any(type_index, 0, place(bytes(8) + header + cell) + 8)

    @property
    def state(self):
        """The strong count, and how often the object has been deleted."""
        assert set(self.deletions) <= {DELETE_BOTH}
        return count(self.value), len(self.deletions)


UNTOUCHED, SHARED, DELETED = (1, 0), (2, 0), (0, 1)


def foreign_array(*values):
    """An array that takes over `values`."""
    data = place(b"".join(map(bytes, values)))
    return Foreign(ARRAY, struct.pack("PqqP", data, len(values), len(values), 0), values)


def foreign_function(body):
    """A function whose safe call is `body(arguments, result_pointer) -> status`."""
    safe_call = entry(SafeCall, lambda _, args, size, result: body(args[:size], result))
    return Foreign(FUNCTION, struct.pack("PP", safe_call, 0))


class Memory:
    """The float32 elements 0, 1, …, and a `DLTensor` on them."""

    def __init__(self, shape=(4,), strides=None, size=4, device=(1, 0), dtype=(2, 32, 1)):
        self.address = place(struct.pack(f"{size}f", *range(size)))
        self.elements = (c.c_float * size).from_address(self.address)
        dims = place(words(shape)), place(words(strides)) if strides else 0
        self.cell = struct.pack("PiiiBBHPPQ", self.address, *device, len(shape), *dtype, *dims, 0)
        self.lent = Any(DL_TENSOR_PTR, 0, place(self.cell))

    def tensor(self):
        return Foreign(TENSOR, self.cell)


class Slot:
    """A caller's slot that owns the object of `value`, and an rvalue reference to it."""

    def __init__(self, value):
        self.content = c.c_int64.from_address(place(words([value.payload])))
        self.value = Any(RVALUE_REF, 0, c.addressof(self.content))

    @property
    def is_empty(self):
        return self.content.value == 0


def call(f, *args):
    """Makes a safe call to `f`, and returns the raw result, which the caller owns."""
    function = dlbridge.convert_func(f)
    handle, result = value_of(function).payload, Any()
    safe_call = SafeCall(c.c_void_p.from_address(handle + 24).value)
    status = safe_call(handle, (Any * len(args))(*args), len(args), c.byref(result))
    if status != 0:
        assert (status, bytes(result)) == (-1, bytes(16))
        _raise_from_slot()
    return result


def as_argument(value, tensor_cls=None):
    """What a callback gets when a native caller lends it `value`."""
    seen = []
    call(dlbridge.convert_func(seen.append, tensor_cls), value)
    return seen.pop()


def returning(value):
    """A function of another library that gives `value` away."""

    def body(_, result):
        result[0] = value
        return 0

    return as_argument(foreign_function(body).value)


def as_result(value):
    """What Python gets when a native function returns a new reference to `value`."""
    return returning(retain(value))()


# Failing without an error of its own forwards the one in the thread's slot.
_raise_from_slot = as_argument(foreign_function(lambda *_: -1).value)
