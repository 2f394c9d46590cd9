"""DLPack producers and consumers built with ctypes, for what no framework emits.

It imports no framework, so that a subprocess can use it cheaply.
"""

import ctypes as c

CPU, CUDA, CUDA_HOST, OPENCL, ROCM, CUDA_MANAGED = 1, 2, 3, 4, 10, 13
READ_ONLY, IS_COPIED, PADDED = 1, 2, 4
FLOAT32, UINT8 = (2, 32, 1), (1, 8, 1)
LEGACY, VERSIONED, TABLE = b"dltensor", b"dltensor_versioned", b"dlpack_exchange_api"
USED = {LEGACY: b"used_dltensor", VERSIONED: b"used_dltensor_versioned"}


def _api(name, result, *arguments):
    return c.PYFUNCTYPE(result, *arguments)((name, c.pythonapi))


new_capsule = _api("PyCapsule_New", c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)
name_of = _api("PyCapsule_GetName", c.c_char_p, c.py_object)
_pointer_of = _api("PyCapsule_GetPointer", c.c_void_p, c.py_object, c.c_char_p)
_rename = _api("PyCapsule_SetName", c.c_int, c.py_object, c.c_char_p)
clear_destructor = _api("PyCapsule_SetDestructor", c.c_int, c.py_object, c.c_void_p)
_incref = _api("Py_IncRef", None, c.py_object)
_decref = _api("Py_DecRef", None, c.py_object)

Deleter = c.CFUNCTYPE(None, c.c_void_p)


class DLTensor(c.Structure):
    _fields_ = [
        ("data", c.c_void_p),
        ("device_type", c.c_int32),
        ("device_id", c.c_int32),
        ("ndim", c.c_int32),
        ("code", c.c_uint8),
        ("bits", c.c_uint8),
        ("lanes", c.c_uint16),
        ("shape", c.POINTER(c.c_int64)),
        ("strides", c.POINTER(c.c_int64)),
        ("byte_offset", c.c_uint64),
    ]


class Legacy(c.Structure):
    _fields_ = [("dl", DLTensor), ("context", c.c_void_p), ("deleter", Deleter)]


class Versioned(c.Structure):
    _fields_ = [
        ("major", c.c_uint32),
        ("minor", c.c_uint32),
        ("context", c.c_void_p),
        ("deleter", Deleter),
        ("flags", c.c_uint64),
        ("dl", DLTensor),
    ]


SetError = c.CFUNCTYPE(None, c.c_void_p, c.c_char_p, c.c_char_p)
Out = c.POINTER(c.c_void_p)
Allocate = c.PYFUNCTYPE(c.c_int, c.POINTER(DLTensor), Out, c.c_void_p, SetError)
FromObject = c.PYFUNCTYPE(c.c_int, c.py_object, Out)
ToObject = c.PYFUNCTYPE(c.c_int, c.c_void_p, Out)
Describe = c.PYFUNCTYPE(c.c_int, c.py_object, c.POINTER(DLTensor))
CurrentStream = c.PYFUNCTYPE(c.c_int, c.c_int32, c.c_int32, Out)


class Table(c.Structure):
    _fields_ = [
        ("major", c.c_uint32),
        ("minor", c.c_uint32),
        ("previous", c.c_void_p),
        ("allocate", Allocate),
        ("from_object", FromObject),
        ("to_object", ToObject),
        ("describe", Describe),
        ("current_stream", CurrentStream),
    ]


# Never freed, so that a second deleter call is counted instead of crashing the run.
_immortal = []
# Not even by the exit's last collection, in which a tensor may still call its deleter.
_incref(_immortal)


def _words(values):
    return None if values is None else (c.c_int64 * len(values))(*values)


class Source:
    """Memory that holds the floats 0 to 63, a description of it, and counts of its uses."""

    def __init__(
        self,
        shape=(4,),
        *,
        strides=None,
        dtype=FLOAT32,
        device=(CPU, 0),
        data=...,
        ndim=None,
        byte_offset=0,
        flags=0,
        version=(1, 3),
        deleter=True,
    ):
        self.memory = (c.c_float * 64)(*range(64))
        self.address = c.addressof(self.memory) if data is ... else data
        self.device, self.flags, self.version = device, flags, version
        self.made = self.deleted = 0
        ndim = len(shape) if ndim is None else ndim
        self.dl = DLTensor(
            self.address, *device, ndim, *dtype, _words(shape), _words(strides), byte_offset
        )
        self.deleter = Deleter(self._count_deletion) if deleter else Deleter()

    def _count_deletion(self, _):
        self.deleted += 1

    @property
    def counts(self):
        """How many managed tensors were made, and how often a deleter ran."""
        return self.made, self.deleted

    def managed(self, versioned=True):
        if versioned:
            managed = Versioned(*self.version, None, self.deleter, self.flags, self.dl)
        else:
            managed = Legacy(self.dl, None, self.deleter)
        _immortal.append((managed, self))
        self.made += 1
        return c.addressof(managed)

    def capsule(self, versioned=True):
        """It has no destructor, so every deleter call is the consumer's."""
        return new_capsule(self.managed(versioned), VERSIONED if versioned else LEGACY, None)


class Producer:
    """Has `__dlpack__`, and records the keywords of each call."""

    def __init__(self, source):
        self.source, self.calls = source, []

    def __dlpack_device__(self):
        return self.source.device

    def __dlpack__(self, **keywords):
        self.calls.append(keywords)
        return self.source.capsule()

    @property
    def streams(self):
        return [call.get("stream", "absent") for call in self.calls]


class OldProducer(Producer):
    """Predates `max_version`."""

    def __dlpack__(self, stream=None):
        self.calls.append({"stream": stream})
        return self.source.capsule(versioned=False)


class StreamProducer(Producer):
    """Tells its current stream through the CUDA array interface, as CuPy does."""

    def __init__(self, stream, device=(CUDA, 0)):
        super().__init__(Source(device=device, data=0x7000_0000))
        self.__cuda_array_interface__ = {"stream": stream}


def table_class(
    *, majors=(1,), stream=0, consume=None, export=None, with_method=False, allocate=None
):
    """A class of `Source` holders with a chain of exchange tables, newest first.

    Only the tables of major version 1 have functions. `consume(managed)` gives the object for an
    incoming tensor, or None to fail. `allocate(shape, dtype, device)` gives a new `Source`.
    """

    def from_object(holder, out):
        out[0] = holder.source.managed()
        return 0

    def to_object(managed, out):
        made = consume(Taken(Versioned.from_address(managed)))
        if made is None:
            return -1
        _incref(made)
        out[0] = id(made)
        return 0

    def current_stream(device_type, index, out):
        out[0] = stream
        return 0

    def allocator(prototype, out, context, set_error):
        dl = prototype[0]
        dtype, device = (dl.code, dl.bits, dl.lanes), (dl.device_type, dl.device_id)
        try:
            out[0] = allocate(tuple(dl.shape[: dl.ndim]), dtype, device).managed()
        except Exception as error:
            set_error(context, type(error).__name__.encode(), str(error).encode())
            return -1
        return 0

    previous = None
    for major in reversed(majors):
        table = Table(major, 0, previous)
        if major == 1:
            table.allocate = Allocate(allocator) if allocate else Allocate()
            table.from_object = export or FromObject(from_object)
            table.to_object = ToObject(to_object) if consume else ToObject()
            table.current_stream = CurrentStream(current_stream)
        _immortal.append(table)
        previous = c.addressof(table)
    members = {"__dlpack_c_exchange_api__": new_capsule(previous, TABLE, None)}
    if with_method:
        return type("Holder", (Producer,), members)
    return type("Holder", (), {**members, "__init__": Producer.__init__})


class Pool:
    """A framework's allocator for `table_class`, which records what it makes."""

    def __init__(self):
        self.made = []

    def __call__(self, shape, dtype, device):
        self.made.append(Source(shape, dtype=dtype, device=device))
        return self.made[-1]


def table_of(cls):
    return Table.from_address(_pointer_of(cls.__dlpack_c_exchange_api__, TABLE))


def steal(pointer):
    """The object behind a new reference."""
    stolen = c.cast(pointer, c.py_object).value
    _decref(stolen)
    return stolen


class Taken:
    """A managed tensor in a consumer's hands."""

    def __init__(self, managed):
        self.managed, self.dl = managed, managed.dl
        self.shape = tuple(self.dl.shape[axis] for axis in range(self.dl.ndim))
        self.strides = tuple(self.dl.strides[axis] for axis in range(self.dl.ndim))
        self.dtype = (self.dl.code, self.dl.bits, self.dl.lanes)

    def delete(self):
        """Runs the deleter, without the GIL."""
        self.managed.deleter(c.addressof(self.managed))


def peek(capsule):
    name = name_of(capsule)
    form = Versioned if name == VERSIONED else Legacy
    return Taken(form.from_address(_pointer_of(capsule, name)))


def consume(capsule):
    taken = peek(capsule)
    _rename(capsule, USED[name_of(capsule)])
    return taken


ROUTES = {
    "legacy capsule": lambda source: source.capsule(versioned=False),
    "versioned capsule": Source.capsule,
    "method": Producer,
    "old method": OldProducer,
    "table": table_class(),
}
"""Every way to offer a `Source`."""

VERSIONED_ROUTES = ["versioned capsule", "method", "table"]
