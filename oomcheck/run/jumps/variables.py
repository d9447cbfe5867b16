"""The numbers, iterators and containers that the running script can reach, each by a path that holds none alive."""

import contextlib
import functools
import numbers
import re
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from types import CodeType, FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from oomcheck.locations import PACKAGE, is_users, is_users_module
from oomcheck.meta.call_sites import OUTERMOST, is_foreign
from oomcheck.run.jumps import iterators
from oomcheck.run.jumps.measures import is_followed_in_a_library, measure, moved, plain
from oomcheck.tracing import instrument
from oomcheck.tracing.decoding.variables import assign_local, locals_of

_DEEPEST, _MOST_ITEMS, _MOST_ENTRIES, _MOST_OBJECTS = 9, 64, 4096, 50_000
_FEW_ITEMS = 16
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"_modules", "_buffers"}
_OPAQUE_MODULES = ("oomcheck.", "torch.distributed", "torch._")
_SELF_RELIANT = re.compile(r"(queue|threading|concurrent|logging|tqdm|rich|.*lightning.*\.callbacks\.progress)(\.|$)")
"""The modules of classes that rely on their own counts, as on the number of a bar or of a thread's next item."""


class Path(NamedTuple):
    code: CodeType | None
    """That of the frame where it starts, or None for the iterators of the loop itself."""
    keys: tuple[Hashable, ...]
    """First `locals`, `globals` or `iterators`, and then one for each object on the way."""
    is_users: bool
    """Whether no library's object lies on the way."""

    @property
    def has_owner(self) -> bool:
        """Whether it leads into an object, and not to a frame's own variable."""
        return len(self.keys) > 2


def _is_index(items: Iterable[Any]) -> bool:
    """Whether they are records, as a dataset's annotations or a sampler's batches are, and so hold no counter."""
    return set(map(type, items)) in ({dict}, {list})


@functools.cache
def _is_self_reliant(kind: type) -> bool:
    return any(_SELF_RELIANT.match(each.__module__) for each in kind.__mro__)


def _parts(value: Any) -> Any:
    """A mapping or a sequence of what a value holds, which writes through to it where that can be done."""
    if isinstance(value, dict):
        is_small = len(value) <= _MOST_ITEMS or (len(value) <= _MOST_ENTRIES and not _is_index(value.values()))
        return value if is_small else None
    if isinstance(value, list | tuple):
        return value if len(value) <= _FEW_ITEMS or (len(value) <= _MOST_ITEMS and not _is_index(value)) else None
    kind: type = type(value)
    if isinstance(value, Tensor | numbers.Number | str):
        return None
    if _is_self_reliant(kind):  # but a progress bar that the script updates by hand may be its count of the steps
        is_manual_bar = getattr(value, "iterable", True) is None and hasattr(value, "n")
        return _Attributes(value, ["n"]) if is_manual_bar else None
    if kind in iterators.WRAPPERS:
        return iterators.sources(value)
    if isinstance(value, GeneratorType) and (frame := value.gi_frame):
        is_self_reliant = _SELF_RELIANT.match(frame.f_globals.get("__name__", ""))
        return iterators.sources(value) if is_self_reliant else _Locals(frame, iterators.sources(value))
    if isinstance(value, FunctionType):
        return _Cells(value) if is_users(value.__code__.co_filename) else None
    if isinstance(value, MethodType):
        return {"self": value.__self__} if _is_users(value.__self__) else None
    if isinstance(value, functools.partial):
        return _Attributes(value, ["func", "args", "keywords"])
    if isinstance(value, ModuleType):
        return vars(value) if is_users(vars(value).get("__file__") or "<") else None
    if isinstance(value, type):
        return _Attributes(value, list(vars(value))) if is_users_module(value.__module__) else None
    if kind.__module__.startswith(_OPAQUE_MODULES) and not _is_users(value):
        return {"_modules": value._modules} if isinstance(value, nn.Module) else None  # a wrapper, such as FSDP's
    if kind.__dictoffset__:
        return vars(value)
    return _Attributes(value, kind.__slots__) if hasattr(kind, "__slots__") and _is_users(value) else None


class _Locals:
    """Those of a frame by their names, and by numbers those of its `held` iterators that have none."""

    def __init__(self, frame: FrameType, held: Sequence[Any] = ()) -> None:
        self._frame, self._held = frame, held

    def items(self) -> list[tuple[str | int, Any]]:
        with locals_of(self._frame) as names:
            unnamed = (each for each in self._held if all(each is not value for value in names.values()))
            return [*names.items(), *enumerate(unnamed)]

    def __getitem__(self, name: str | int) -> Any:
        if isinstance(name, int):
            return dict(self.items())[name]
        with locals_of(self._frame) as names:
            return names[name]

    def __setitem__(self, name: str, value: Any) -> None:
        with locals_of(self._frame) as names:
            assign_local(self._frame, names, name, value)


class _Cells:
    """A function's by their numbers, with its attributes and its defaults."""

    def __init__(self, function: FunctionType) -> None:
        self._cells = function.__closure__ or ()
        self._others = {"attributes": vars(function), "defaults": function.__defaults__}

    def items(self) -> Iterator[tuple[int | str, Any]]:
        yield from ((name, each) for name, each in self._others.items() if each)
        for index, cell in enumerate(self._cells):
            with contextlib.suppress(ValueError):  # its variable has no value yet
                yield index, cell.cell_contents

    def __getitem__(self, key: int | str) -> Any:
        return dict(self.items())[key]

    def __setitem__(self, index: int, value: Any) -> None:
        self._cells[index].cell_contents = value


class _Attributes:
    """Those of a class, or the slots of an object."""

    def __init__(self, owner: Any, names: Iterable[str]) -> None:
        self._owner, self._names = owner, [names] if isinstance(names, str) else names

    def items(self) -> list[tuple[str, Any]]:
        return [(name, self[name]) for name in self._names]

    def __getitem__(self, name: str) -> Any:
        return vars(self._owner)[name] if isinstance(self._owner, type) else getattr(self._owner, name, None)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._owner, name, value)


def _entries(value: Any, parts: Any) -> Iterator[tuple[Hashable, Any]]:
    """Those whose keys can go into a path."""
    is_module = isinstance(value, nn.Module)
    if is_module and type(value).__module__.startswith("torch.nn.modules") and not value._modules:
        return
    for key, part in enumerate(parts) if isinstance(parts, list | tuple) else list(parts.items()):
        if type(key) is int or (
            type(key) is str and not key.startswith("__") and not (is_module and key in _OF_EVERY_MODULE)
        ):
            yield key, part


def _chosen_numbers(container: Iterable[Any]) -> set[int]:
    """Its integers, unless they only count from 0, as the keys of a vocabulary do."""
    found = {each for each in container if type(each) is int}
    return set() if found == set(range(len(found))) else found


def _is_users(value: Any) -> bool:
    """For a plain container too, which belongs to whoever holds it."""
    if type(value).__module__ in ("builtins", "collections", "argparse", "types"):
        return True
    # `fully_shard` gives a module a new class, which derives from its own.
    return any(is_users_module(each.__module__) for each in type(value).__mro__[:-1])


class Variables:
    """Those of the running frames, and those in the loop's `own` iterators. Do not keep it: it keeps tensors alive."""

    def __init__(self, frame: FrameType | None, own: list[Any]) -> None:
        self._own = own
        self._frames: dict[CodeType, FrameType] = {}
        self.listed: set[int] = set()
        """The integers that `find` met among the keys and items of the user's own containers."""
        while frame is not None and frame.f_code not in OUTERMOST:
            if is_foreign(frame.f_code.co_filename) or instrument.is_rewritten(frame.f_code):
                self._frames.setdefault(frame.f_code, frame)
            frame = frame.f_back

    def find(self) -> dict[Path, float]:
        """Every variable with its measure, each by its shortest path."""
        found: dict[Path, float] = {}
        waiting: deque[tuple[Path, Any, Any]] = deque([(Path(None, ("iterators",), True), None, self._own)])
        seen: dict[int, Any] = {}
        for code, frame in self._frames.items():
            own = is_users(code.co_filename)
            if frame.f_code.co_name != "<module>":
                stands_for_users = own or code.co_filename.startswith(PACKAGE)  # the script of a config
                waiting.append((Path(code, ("locals",), stands_for_users), None, _Locals(frame)))
            if own and id(frame.f_globals) not in seen:
                seen[id(frame.f_globals)] = frame.f_globals
                waiting.append((Path(code, ("globals",), own), None, frame.f_globals))
        while waiting:
            path, holder, parts = waiting.popleft()
            if path.is_users and isinstance(holder, dict | list | tuple):
                self.listed |= _chosen_numbers(holder)
            for key, value in _entries(holder, parts):
                is_number = plain(value) is not None
                if not is_number and (id(value) in seen or type(value) in (str, bool, type(None))):
                    continue
                inner = path._replace(keys=(*path.keys, key))
                is_fixed = (
                    isinstance(parts, tuple) if is_number else not (path.is_users or is_followed_in_a_library(value))
                )
                if not is_fixed and (size := measure(value)) is not None:
                    found[inner] = size
                if not is_number and len(inner.keys) < _DEEPEST and len(seen) < _MOST_OBJECTS:
                    seen[id(value)] = value
                    if (below := _parts(value)) is not None:
                        waiting.append((inner._replace(is_users=path.is_users and _is_users(value)), value, below))
        return found

    def _holder(self, code: CodeType | None, keys: tuple[Hashable, ...]) -> Any:
        """The parts of the object at the end of these keys."""
        parts: Any = self._own
        if code:
            frame = self._frames[code]
            parts = frame.f_globals if keys[0] == "globals" else _Locals(frame)
        for key in keys[1:]:
            parts = _parts(_item(parts, key))
        return parts

    def read(self, paths: Iterable[Path]) -> dict[Path, float]:
        holder = functools.cache(self._holder)  # the way to many neighbours is gone once
        return {path: size for path in paths if (size := measure(_value_in(holder, path))) is not None}

    def value(self, path: Path) -> Any:
        """None if something on the way is gone."""
        return _value_in(self._holder, path)

    def owner(self, path: Path) -> Any:
        """The object that a variable belongs to. None for a frame's own."""
        return self.value(path._replace(keys=path.keys[:-1])) if path.has_owner else None

    def write(self, path: Path, target: float, rate: float) -> None:
        """Gives a variable this measure. It moves by `rate` in a cycle."""
        holder, key = self._holder(path.code, path.keys[:-1]), path.keys[-1]
        if (new := moved(holder[key], target, rate)) is not holder[key] and not isinstance(holder, tuple):
            holder[key] = new


def _value_in(holder: Callable[[CodeType | None, tuple[Hashable, ...]], Any], path: Path) -> Any:
    try:
        return _item(holder(path.code, path.keys[:-1]), path.keys[-1])
    except (LookupError, TypeError):
        return None


def _item(parts: Any, key: Hashable) -> Any:
    """With no side effect, which a `defaultdict` would have."""
    if isinstance(parts, dict) and key not in parts:
        raise KeyError(key)
    return parts[key]
