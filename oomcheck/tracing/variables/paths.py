"""The numbers, iterators and containers that the running script can reach, each by a path that holds none alive."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from oomcheck.locations import PACKAGE, is_users
from oomcheck.meta.call_sites import OUTERMOST, is_foreign
from oomcheck.meta.symbolic.sizes import Size
from oomcheck.tracing.hook_calls import is_rewritten
from oomcheck.tracing.variables.holders import Locals, belongs_to_user, entries, parts_of
from oomcheck.tracing.variables.measures import measure, moved, plain

_MOST_OBJECTS = 50_000
_Keys = tuple[Hashable, ...]
_Holders = dict[tuple[str, _Keys], Any]


class Path(NamedTuple):
    function: str
    """The function of the frame where the path starts, or "" for the iterators of the loop itself."""
    keys: _Keys
    """First `locals`, `globals` or `iterators`, and then one for each object on the way."""
    is_users: bool
    """Whether no library's object lies on the way."""

    @property
    def has_owner(self) -> bool:
        """Whether it leads into an object, and not to a frame's own variable."""
        return len(self.keys) > 2


class Variable(NamedTuple):
    path: Path
    value: Any
    is_in_tuple: bool


class SearchLimits(NamedTuple):
    """How far a search goes."""

    depth: int
    """The most keys of a path."""
    whole: int
    """The length up to which a container is entered whatever it holds."""
    all_globals: bool
    """Whether a frame's globals count even if its code does not name them."""


class Variables:
    """The variables of some frames and of the loop's `own` iterators.

    Do not keep an instance: it keeps tensors alive.
    """

    def __init__(self, frames: Iterable[FrameType], own: list[Any], reach: SearchLimits) -> None:
        """The innermost frame comes first."""
        self._own, self._reach = own, reach
        self._frames: dict[str, FrameType] = {}
        for frame in frames:
            code = frame.f_code  # it is no key itself, since hashing code is slow
            self._frames.setdefault(f"{code.co_filename}:{code.co_firstlineno} {code.co_name}", frame)

    @property
    def codes(self) -> list[CodeType]:
        """The code of each frame."""
        return [frame.f_code for frame in self._frames.values()]

    def walk(self) -> Iterator[Variable]:
        """Every number, and every other object once, by its shortest path."""
        waiting: deque[tuple[Path, Any, Any]] = deque([(Path("", ("iterators",), True), None, self._own)])
        seen: dict[int, Any] = {}
        for function, frame in self._frames.items():
            own = is_users((code := frame.f_code).co_filename)
            if code.co_name != "<module>":
                stands_for_users = own or code.co_filename.startswith(PACKAGE)  # the script of a config
                waiting.append((Path(function, ("locals",), stands_for_users), None, Locals(frame)))
            if own and id(frame.f_globals) not in seen:
                seen[id(frame.f_globals)] = names = frame.f_globals
                if not self._reach.all_globals:
                    names = {name: names[name] for name in code.co_names if name in names}
                waiting.append((Path(function, ("globals",), own), None, names))
        while waiting:
            path, holder, parts = waiting.popleft()
            for key, value in entries(holder, parts):
                is_number = plain(value) is not None
                if not is_number and (id(value) in seen or type(value) in (str, bool, type(None))):
                    continue
                inner = Path(path.function, (*path.keys, key), path.is_users)
                yield Variable(inner, value, isinstance(parts, tuple))
                if not is_number and len(inner.keys) < self._reach.depth and len(seen) < _MOST_OBJECTS:
                    seen[id(value)] = value
                    if (below := parts_of(value, self._reach.whole)) is not None:
                        is_own = path.is_users and belongs_to_user(value)
                        waiting.append((inner._replace(is_users=is_own), value, below))

    def _holder(self, function: str, keys: _Keys, known: _Holders) -> Any:
        """The parts of the object at the end of these keys. `known` gathers those on the way, for its neighbours."""
        if (function, keys) not in known:
            if len(keys) > 1:
                parts = parts_of(_item(self._holder(function, keys[:-1], known), keys[-1]), self._reach.whole)
            elif function:
                frame = self._frames[function]
                parts = frame.f_globals if keys[0] == "globals" else Locals(frame)
            else:
                parts = self._own
            known[function, keys] = parts
        return known[function, keys]

    def _value(self, path: Path, known: _Holders) -> Any:
        try:
            return _item(self._holder(path.function, path.keys[:-1], known), path.keys[-1])
        except (LookupError, TypeError):
            return None

    def read(self, paths: Iterable[Path]) -> dict[Path, float]:
        known: _Holders = {}
        return {path: size for path in paths if (size := measure(self._value(path, known))) is not None}

    def value(self, path: Path) -> Any:
        """The value at a path, or None if something on the way is gone."""
        return self._value(path, {})

    def owner(self, path: Path) -> Any:
        """The object that a variable belongs to. None for a frame's own."""
        return self.value(path._replace(keys=path.keys[:-1])) if path.has_owner else None

    def write(self, path: Path, target: float | Size, rate: float) -> None:
        """Gives a variable this measure. It moves by `rate` in a cycle."""
        holder, key = self._holder(path.function, path.keys[:-1], {}), path.keys[-1]
        if (new := moved(holder[key], target, rate)) is not holder[key] and not isinstance(holder, tuple):
            # A subclass of `list` may refuse an assignment, as Lightning's window of rising numbers does.
            kind: Any = list if isinstance(holder, list) else type(holder)
            kind.__setitem__(holder, key, new)


def running_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """The frames of the job and of its libraries, from this one outwards."""
    while frame is not None and frame.f_code not in OUTERMOST:
        if is_foreign(frame.f_code.co_filename) or is_rewritten(frame.f_code):
            yield frame
        frame = frame.f_back


def _item(parts: Any, key: Hashable) -> Any:
    """`parts[key]`, without the side effect that a `defaultdict` would have."""
    if isinstance(parts, dict) and key not in parts:
        raise KeyError(key)
    return parts[key]
