"""Checks that the dims and the `data` section agree with each other."""

from collections.abc import Mapping

from oomcheck.config.settings import DYNAMIC_SAMPLERS, SAMPLERS, DataSettings, DimSettings
from oomcheck.errors import InputError
from oomcheck.suggest import suggest

_BUDGET_KEYS = ("budget", "buckets", "bucket_edges", "max_batch_size", "quadratic_length")
_LAYOUT_KEYS = ("delimiter", "header", "quoting")


def check_data(dims: Mapping[str, int | DimSettings], data: DataSettings | None, prefix: str) -> None:
    varying = {name: dim for name, dim in dims.items() if isinstance(dim, DimSettings)}
    for name, dim in varying.items():
        _check_dim(dim, data, f"{prefix}dims.{name}")
    if data is None:
        return
    key = f"{prefix}data"
    if not data.file and data.count is None:
        raise InputError("there are no samples", "Set `file`, or `count` if you have no file yet.", key=key)
    if data.file and data.count is not None:
        raise InputError("the file already gives the number of samples", "Remove `count`.", key=f"{key}.count")
    _check_delimiter(data.delimiter, key)
    _check_sampler(data, key)


def _check_dim(dim: DimSettings, data: DataSettings | None, key: str) -> None:
    figures = [figure for figure in (dim.min, dim.median, dim.max) if figure is not None]
    if not dim.columns and not figures:
        raise InputError("the dim has no lengths", "Set `column`, or `min`, `median` and `max`, or a number.", key=key)
    if dim.columns and figures:
        raise InputError("the dim has both a column and figures", "Keep `column`, or `min`, `median`, `max`.", key=key)
    if dim.columns and not (data and data.file):
        raise InputError("a column needs a file", "Add `data: {file: train.csv}`.", key=f"{key}.column")
    if figures and (len(figures) < 3 or figures != sorted(figures)):
        raise InputError("the figures do not describe lengths", "Give all three, with min <= median <= max.", key=key)
    if figures and data is None:
        raise InputError("the number of samples is missing", "Add `data: {count: 10000}`.", key=key)
    if figures and (dim.measure or dim.file):
        raise InputError("`measure` and `file` apply to a column", "Remove them, or set `column`.", key=key)
    if len(set(dim.columns)) < len(dim.columns):
        raise InputError("a column is named twice", "Name each once. To count one twice, set `scale: 2`.", key=key)
    for name in _LAYOUT_KEYS:
        if getattr(dim, name) is not None and not dim.file:
            raise InputError("the dim has no `file` of its own", f"Set `data.{name}`.", key=f"{key}.{name}")
    _check_delimiter(dim.delimiter, key)
    if dim.tokenizer is not None and dim.measure not in (None, "tokens"):
        raise InputError(f"a tokenizer cannot count {dim.measure}", "Set `measure: tokens`.", key=f"{key}.tokenizer")
    if dim.measure == "tokens" and dim.tokenizer is None:
        remedy = "Set `tokenizer` to a hub id or a folder."
        raise InputError("counting tokens needs a tokenizer", remedy, key=f"{key}.measure")


def _check_delimiter(delimiter: str | None, key: str) -> None:
    if delimiter is not None and delimiter in '"\r\n\0':
        remedy = 'Write one such as "|", or tab.'
        raise InputError(f"{delimiter!r} cannot separate cells", remedy, key=f"{key}.delimiter")


def _check_sampler(data: DataSettings, key: str) -> None:
    own = ":" in data.sampler
    if not own and data.sampler not in SAMPLERS:
        remedy = f"{suggest(data.sampler, SAMPLERS, 'samplers')} Your own is named as file.py:function."
        raise InputError(f"there is no sampler {data.sampler!r}", remedy, key=f"{key}.sampler")
    if data.sampler_args and not own:
        remedy = "Remove them, or set `sampler: file.py:function`."
        raise InputError("only your own sampler takes arguments", remedy, key=f"{key}.sampler_args")
    if data.sampler in DYNAMIC_SAMPLERS and data.budget is None:
        remedy = "Set `budget`: the most that samples x longest may be in a batch, in the unit of the first column."
        raise InputError(f"{data.sampler} needs a budget", remedy, key=f"{key}.sampler")
    for name in _BUDGET_KEYS:
        if getattr(data, name) is not None and data.sampler not in DYNAMIC_SAMPLERS:
            remedy = "Set `sampler: dynamic`, or remove this key."
            raise InputError(f"the sampler {data.sampler} has no use for it", remedy, key=f"{key}.{name}")
    if data.buckets is not None and data.bucket_edges is not None:
        raise InputError("both `buckets` and `bucket_edges` are set", "Keep one.", key=f"{key}.bucket_edges")
    if data.sampler == "dynamic_sorted" and (data.buckets or data.bucket_edges):
        raise InputError("dynamic_sorted has no buckets", "Set `sampler: dynamic`.", key=f"{key}.sampler")
    edges = data.bucket_edges
    if edges is not None and (not edges or edges[0] <= 0 or edges != sorted(set(edges))):
        raise InputError("the edges must be positive and rise", "Sort them.", key=f"{key}.bucket_edges")
