"""Notices lengths that look as if they are in the wrong unit."""

import re

import numpy as np

from oomcheck.config.settings import DimSettings
from oomcheck.guesses import Guess, either_way

_SECONDS = re.compile(r"(^|[\W_])(duration|dur|seconds|secs?)($|[\W_])")
_MILLISECONDS = re.compile(r"(^|[\W_])(ms|msec|millis(econds)?)($|[\W_])")
_AUDIO_SAMPLES = re.compile(r"(^|[\W_])samples($|[\W_])")
_COUNTS = re.compile(r"(^|[\W_])(n|num|count|samples|frames|tokens|words|chars)($|[\W_])")
_FRAME_DIMS = re.compile(r"frame|time|mel|step")


def unit_doubt(name: str, dim: DimSettings, values: np.ndarray) -> Guess | None:
    """Says what looks wrong in the unit of a dim's lengths, and what to change."""
    written = " + ".join(dim.columns)
    column = written.lower()
    median, longest = float(np.median(values)), float(values.max())
    scaled = median * dim.scale
    start = f"The lengths of `{name}` may be in the wrong unit: `{written}` has a median of {median:g}"

    def because(sign: str, remedy: str = "Check `scale`.") -> Guess:
        return either_way(f"{start}{sign}.", remedy, key=f"dims.{name}.scale")

    in_seconds = _SECONDS.search(column) and not _MILLISECONDS.search(column)
    whole = bool((values == np.round(values)).all())
    if "features" in column and values.min() == longest and longest in (80, 128):
        return because(" in every row, which looks like the number of mel bins", "Give the frames as a number.")
    if dim.measure or dim.tokenizer:
        return None
    in_thousandths = not whole and longest < 1000 and np.allclose(values, np.round(values, 3), 0, 1e-9)
    if in_thousandths and not in_seconds and (_COUNTS.search(column) or _MILLISECONDS.search(column)):
        return because(", though it should be a whole number", "If its points separate thousands, remove them.")
    if in_seconds and median >= 600 and dim.scale >= 20:
        return because(", which looks like milliseconds or audio samples, but `scale` suits seconds")
    if dim.scale == 1 and (not whole or (in_seconds and median < 60)):
        return because(
            ", which looks like seconds, and no `scale`", "Set `scale` to the frames or samples in a second."
        )
    if longest * dim.scale <= 2 and longest > values.min():
        return because(", and after `scale` no sample is longer than 2")
    if _MILLISECONDS.search(column) and dim.scale >= 50:
        return because(", in milliseconds by its name, but `scale` suits seconds")
    if (in_seconds or _MILLISECONDS.search(column)) and scaled < 8:
        return because(f", which `scale` turns into only {scaled:g}")
    if _AUDIO_SAMPLES.search(column) and scaled >= 20_000 and (dim.scale > 3 or _FRAME_DIMS.search(name.lower())):
        return because(", which counts audio samples", "For frames, set `scale` to 1 / the hop length.")
    return None
