"""Rust and Python call each other with tensors.

Extensions that are built with dlbridge work without this package. It has the classes that they
all share, and the functions for working with native values directly.
"""

from ._module import Module, load_as_module, load_module
from ._native import (
    Array,
    DataType,
    Device,
    Dict,
    Executor,
    Function,
    Future,
    List,
    Map,
    Moved,
    Object,
    PanicError,
    Tensor,
    __version__,
    convert_func,
    from_dlpack,
    get_class,
    list_global_funcs,
    move,
    register_error,
    status_of,
    submit,
)
from ._op import op
from ._py_func import Spec, py_func
from ._registry import get_global_func, register_global_func, remove_global_func

__all__ = [
    "Array",
    "DataType",
    "Device",
    "Dict",
    "Executor",
    "Function",
    "Future",
    "List",
    "Map",
    "Module",
    "Moved",
    "Object",
    "PanicError",
    "Spec",
    "Tensor",
    "__version__",
    "convert_func",
    "from_dlpack",
    "get_class",
    "get_global_func",
    "list_global_funcs",
    "load_as_module",
    "load_module",
    "move",
    "op",
    "py_func",
    "register_error",
    "register_global_func",
    "remove_global_func",
    "status_of",
    "submit",
]
