"""Makes a replacement for one of Python's built-in functions a built-in function too.

Programs can tell the difference: `class Timer: now = time.time` makes a method of any other function, and some compare
`type(print)` with `type(open)` to see whether `print` has been replaced.
"""

import ctypes
from collections.abc import Callable
from types import ModuleType
from typing import Any, cast

_TAKES_ANY_ARGUMENTS = 3
"""`METH_VARARGS | METH_KEYWORDS` in CPython's methodobject.h."""
_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.py_object)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("call", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def builtin_like(original: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """A built-in function that calls `function`, with the name, the signature and the text of `original`."""
    name, signature = original.__name__, original.__text_signature__
    doc = f"{name}{signature}\n--\n\n{original.__doc__}" if signature else original.__doc__ or ""
    # Its C function is `PyObject_Call`, which calls the owner. As a module, that has it pickled by its name.
    call = ctypes.cast(ctypes.pythonapi.PyObject_Call, ctypes.c_void_p)
    definition = _MethodDef(name.encode(), call, _TAKES_ANY_ARGUMENTS, doc.encode())
    owner = type("module", (ModuleType,), {"__call__": staticmethod(function), "definition": definition})(name)
    return cast(Callable[..., Any], _new_function(ctypes.addressof(definition), owner, original.__module__))
