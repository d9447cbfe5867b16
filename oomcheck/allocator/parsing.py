"""Reads the text of `PYTORCH_CUDA_ALLOC_CONF`."""

import difflib
import re

from oomcheck.allocator.settings import MIB, OCTAVES, OWN_SEGMENT_FROM, AllocatorSettings
from oomcheck.errors import InputError, TraceError

MODELLED = (
    "backend",
    "expandable_segments",
    "garbage_collection_threshold",
    "large_segment_size_mb",
    "max_non_split_rounding_mb",
    "max_split_size_mb",
    "per_process_memory_fraction",
    "roundup_power2_divisions",
    "throw_on_cudamalloc_oom",
)
# These concern host memory, locking or CUDA graphs, so they move no block of an eager run.
INERT_SWITCHES = (
    "graph_capture_record_stream_reuse",
    "pinned_free_catch_all",
    "pinned_use_background_threads",
    "pinned_use_cuda_host_register",
    "pinned_use_hip_host_register",
    "release_lock_on_cudamalloc",
    "release_lock_on_hipmalloc",
)
INERT_NUMBERS = (
    "pinned_max_cached_size_mb",
    "pinned_max_round_threshold_mb",
    "pinned_num_register_threads",
    "pinned_reserve_segment_size_mb",
)
OPTION = re.compile(r"(\w+):(\[[^\[\]]*\]|[^,:\[\]]+)(?:,|$)")
# PyTorch reads numbers with std::stoull and std::stod (c10/core/AllocatorConfig.h). They stop at the first character
# that is no part of one, so `128MB` and `128.0` are 128.
_LEADING_INTEGER = re.compile(r"([-+]?)0*([0-9]+)")
_LEADING_DECIMAL = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_SIZE_T_VALUES = 2**64
_MOST_REGISTER_THREADS = 128


def parse_settings(text: str, memory_fraction: float | None = None) -> AllocatorSettings:
    """The allocator's settings that the text gives.

    `memory_fraction` wins over one in the text, as a call to `set_per_process_memory_fraction` would.
    """
    options = _split(text)
    _refuse_unmodelled(options)
    large = _megabytes(options, "large_segment_size_mb", OWN_SEGMENT_FROM + MIB) or 20 * MIB
    threshold = _share(options, "garbage_collection_threshold")
    if threshold in (0, 1):
        raise _error(
            "garbage_collection_threshold must be above 0 and below 1", "Write garbage_collection_threshold:0.8."
        )
    written_fraction = _share(options, "per_process_memory_fraction")
    fraction = written_fraction if memory_fraction is None else memory_fraction
    max_split = _megabytes(options, "max_split_size_mb", large)
    return AllocatorSettings(
        expandable_segments=_switch(options, "expandable_segments"),
        max_split_size=None if max_split is None or max_split >= _SIZE_T_VALUES - MIB else max_split,
        max_non_split_rounding=_megabytes(options, "max_non_split_rounding_mb", large) or large,
        large_segment_size=large,
        roundup_power2_divisions=_divisions(options.get("roundup_power2_divisions", "[]")),
        garbage_collection_threshold=threshold or 0.0,
        memory_fraction=None if fraction == 1 else fraction,
    )


def _error(problem: str, remedy: str) -> InputError:
    return InputError(problem, remedy, key="gpu.allocator")


def _split(text: str) -> dict[str, str]:
    text, options, position = "".join(text.split()), {}, 0
    known = MODELLED + INERT_SWITCHES + INERT_NUMBERS
    while position < len(text):
        match = OPTION.match(text, position)
        if not match:
            raise _error(
                f"cannot read {text[position : position + 60]!r}",
                "Write name:value pairs with commas between them, such as expandable_segments:True.",
            )
        name, value = match.groups()
        if name not in known:
            near = difflib.get_close_matches(name.lower(), known, n=1)
            remedy = f"Did you mean {near[0]}?" if near else f"The options include {', '.join(MODELLED)}."
            raise _error(f"PyTorch's allocator has no option {name!r}", remedy)
        options[name], position = value, match.end()
    return options


def _refuse_unmodelled(options: dict[str, str]) -> None:
    """Raises TraceError for an option that cannot be replayed, and InputError for a bad backend or inert option."""
    for name in INERT_SWITCHES:
        _switch(options, name)
    for name in options.keys() & set(INERT_NUMBERS):
        _check_inert_number(name, _integer(name, options[name]))
    backend = options.get("backend", "native")
    if backend == "cudaMallocAsync":
        raise TraceError(
            "gpu.allocator selects backend:cudaMallocAsync, whose pools belong to the driver and cannot be replayed.",
            "Remove it to check the job under PyTorch's own allocator.",
        )
    if backend != "native":
        raise _error(f"there is no backend {backend!r}", "Write backend:native, or leave it out.")
    if _switch(options, "throw_on_cudamalloc_oom"):
        raise TraceError(
            "gpu.allocator sets throw_on_cudamalloc_oom, which changes when an allocation fails and is not replayed.",
            "Remove it to check the job with the usual release and retry.",
        )


def _check_inert_number(name: str, value: int) -> None:
    if name == "pinned_num_register_threads" and (value.bit_count() != 1 or value > _MOST_REGISTER_THREADS):
        raise _error(f"PyTorch refuses {name}:{value}", f"Use a power of two up to {_MOST_REGISTER_THREADS}.")
    if name == "pinned_reserve_segment_size_mb" and not value:
        raise _error(f"PyTorch refuses {name}:0", "Use 1 or more, or leave it out.")


def _switch(options: dict[str, str], name: str) -> bool:
    value = options.get(name, "False")
    if value not in ("True", "False"):
        meant = "False" if value.lower() in ("false", "0", "no", "off") else "True"
        raise _error(f"PyTorch takes only True or False for {name}, not {value!r}", f"Write {name}:{meant}.")
    return value == "True"


def _integer(name: str, value: str) -> int:
    match = _LEADING_INTEGER.match(value)
    if not match or len(match[2]) > 20 or int(match[2]) >= _SIZE_T_VALUES:
        raise _error(f"{name} takes a whole number, not {value[:60]!r}", "Write digits only, with no unit.")
    return int(match[1] + match[2]) % _SIZE_T_VALUES  # so -1 is the largest


def _megabytes(options: dict[str, str], name: str, least: int) -> int | None:
    """An option that is written in MiB, as bytes, or None if it is not set. Less than `least` bytes is refused."""
    if name not in options:
        return None
    size = min(_integer(name, options[name]) * MIB, _SIZE_T_VALUES - MIB)
    if size < least:
        raise _error(f"PyTorch refuses {name}:{options[name]}", f"Use {least // MIB} or more.")
    return size


def _share(options: dict[str, str], name: str) -> float | None:
    if name not in options:
        return None
    match = _LEADING_DECIMAL.match(options[name])
    if not match or not 0 <= (value := float(match[0])) <= 1:
        raise _error(f"{name} takes a share between 0 and 1, not {options[name][:60]!r}", f"Write {name}:0.8.")
    return value


def _power_of_two(text: str, *, zero: bool) -> int:
    value = _integer("roundup_power2_divisions", text)
    if value & (value - 1) or not (value or zero):
        raise _error(f"roundup_power2_divisions takes powers of two, not {value}", "Use 1, 2, 4, 8 and so on.")
    return value


def _divisions(text: str) -> tuple[int, ...]:
    """The value of `roundup_power2_divisions` for each octave.

    The text is one value for all sizes, or `[MiB:value,...,>:value]`. The first pair also covers all smaller sizes.
    """
    if not text.startswith("["):
        return (_power_of_two(text, zero=False),) * OCTAVES
    divisions, last, first = [0] * OCTAVES, 0, True
    for pair in filter(None, text[1:-1].split(",")):
        boundary, colon, written = pair.partition(":")
        if not colon:
            raise _error(f"cannot read {pair[:60]!r}", "Write a list such as roundup_power2_divisions:[256:1,>:4].")
        value = _power_of_two(written, zero=True)
        if boundary == ">":
            start, stop = last + 1, OCTAVES
        else:
            last = min(_power_of_two(boundary, zero=False).bit_length() - 1, OCTAVES - 1)
            start, stop, first = 0 if first else last, last + 1, False
        divisions[start:stop] = [value] * (stop - start)
    return tuple(divisions)
