"""The numbers, iterators and containers that the running script can reach, each by a path that holds none alive."""

import functools
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from oomcheck.locations import PACKAGE, is_users
from oomcheck.meta.call_sites import OUTERMOST, is_foreign
from oomcheck.meta.symbolic.sizes import Size
from oomcheck.tracing.hook_calls import is_rewritten
from oomcheck.tracing.variables.holders import Locals, belongs_to_user, entries, parts_of
from oomcheck.tracing.variables.measures import measure, moved, plain

_MOST_OBJECTS = 50_000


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


class Variable(NamedTuple):
    path: Path
    value: Any
    is_in_tuple: bool


class Reach(NamedTuple):
    """How far a search goes."""

    depth: int
    """The most keys of a path."""
    whole: int
    """The length up to which a container is entered whatever it holds."""
    all_globals: bool
    """Whether a frame's globals count even if its code does not name them."""


class Variables:
    """Those of some frames, and those in the loop's `own` iterators. Do not keep it: it keeps tensors alive."""

    def __init__(self, frames: Iterable[FrameType], own: list[Any], reach: Reach) -> None:
        """The innermost frame comes first."""
        self._own, self._reach = own, reach
        self._frames: dict[CodeType, FrameType] = {}
        for frame in frames:
            self._frames.setdefault(frame.f_code, frame)

    @property
    def codes(self) -> list[CodeType]:
        """Those of its frames."""
        return list(self._frames)

    def walk(self) -> Iterator[Variable]:
        """Every number, and every other object once, by its shortest path."""
        waiting: deque[tuple[Path, Any, Any]] = deque([(Path(None, ("iterators",), True), None, self._own)])
        seen: dict[int, Any] = {}
        for code, frame in self._frames.items():
            own = is_users(code.co_filename)
            if frame.f_code.co_name != "<module>":
                stands_for_users = own or code.co_filename.startswith(PACKAGE)  # the script of a config
                waiting.append((Path(code, ("locals",), stands_for_users), None, Locals(frame)))
            if own and id(frame.f_globals) not in seen:
                seen[id(frame.f_globals)] = frame.f_globals
                named = {name: frame.f_globals[name] for name in code.co_names if name in frame.f_globals}
                waiting.append(
                    (Path(code, ("globals",), own), None, frame.f_globals if self._reach.all_globals else named)
                )
        while waiting:
            path, holder, parts = waiting.popleft()
            for key, value in entries(holder, parts):
                is_number = plain(value) is not None
                if not is_number and (id(value) in seen or type(value) in (str, bool, type(None))):
                    continue
                inner = Path(path.code, (*path.keys, key), path.is_users)
                yield Variable(inner, value, isinstance(parts, tuple))
                if not is_number and len(inner.keys) < self._reach.depth and len(seen) < _MOST_OBJECTS:
                    seen[id(value)] = value
                    if (below := parts_of(value, self._reach.whole)) is not None:
                        is_own = path.is_users and belongs_to_user(value)
                        waiting.append((inner._replace(is_users=is_own), value, below))

    def _holder(self, code: CodeType | None, keys: tuple[Hashable, ...]) -> Any:
        """The parts of the object at the end of these keys."""
        parts: Any = self._own
        if code:
            frame = self._frames[code]
            parts = frame.f_globals if keys[0] == "globals" else Locals(frame)
        for key in keys[1:]:
            parts = parts_of(_item(parts, key), self._reach.whole)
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

    def write(self, path: Path, target: float | Size, rate: float) -> None:
        """Gives a variable this measure. It moves by `rate` in a cycle."""
        holder, key = self._holder(path.code, path.keys[:-1]), path.keys[-1]
        if (new := moved(holder[key], target, rate)) is not holder[key] and not isinstance(holder, tuple):
            holder[key] = new


def running_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Those of the job and of its libraries, from this one outwards."""
    while frame is not None and frame.f_code not in OUTERMOST:
        if is_foreign(frame.f_code.co_filename) or is_rewritten(frame.f_code):
            yield frame
        frame = frame.f_back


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
