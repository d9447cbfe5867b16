"""Parquet files and saved Hugging Face datasets. Only the wanted columns are read."""

import json
import os
import re
from collections.abc import Iterator
from typing import Any

from oomcheck.config.limits import MAX_ROWS
from oomcheck.data.readers import names
from oomcheck.data.readers.length_file import Chunk, LengthFile
from oomcheck.errors import InputError

_BATCH_ROWS = 1024


def read_arrow(source: LengthFile) -> Iterator[Chunk]:
    try:
        import pyarrow
    except ImportError:
        raise source.error("Parquet and Arrow files need pyarrow", "Install oomcheck[data].") from None
    for path in dataset_files(source.path) if os.path.isdir(source.path) else [source.path]:
        try:
            with pyarrow.memory_map(path) as file:
                yield from _read(source, file)
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise InputError(f"cannot read it: {str(error)[:200]}", "Copy or save it again.", file=path) from None


def dataset_files(folder: str) -> list[str]:
    """The shards of a saved dataset or of a folder of Parquet files. Empty if it is neither."""
    entries = sorted(os.listdir(folder))
    if "dataset_dict.json" in entries:
        splits = [name for name in entries if os.path.isfile(os.path.join(folder, name, "state.json"))]
        if len(splits) != 1:
            raise InputError(f"it holds the splits {', '.join(splits)}", "Name the folder of one.", file=folder)
        return dataset_files(os.path.join(folder, splits[0]))
    if "state.json" in entries:
        state = os.path.join(folder, "state.json")
        try:
            with open(state, "rb") as file:
                return [os.path.join(folder, shard["filename"]) for shard in json.load(file)["_data_files"]]
        except (ValueError, KeyError, TypeError, RecursionError):
            raise InputError("it does not list a dataset's files", "Save the dataset again.", file=state) from None
    shards = [
        name for name in entries if name.endswith((".parquet", ".arrow")) and not name.startswith((".", "cache-"))
    ]
    splits = sorted({match[1] for name in shards if (match := re.match(r"(.+)-\d+-of-\d+", name))})
    if len(splits) > 1:
        remedy = f"Name one with a pattern, such as {splits[0]}-*."
        raise InputError(f"it holds the splits {', '.join(splits)}", remedy, file=folder)
    return [os.path.join(folder, name) for name in shards]


def _read(source: LengthFile, file: Any) -> Iterator[Chunk]:
    from pyarrow import ipc, parquet, types

    magic = file.read(6)
    file.seek(0)
    if magic.startswith(b"PAR1"):
        reader = parquet.ParquetFile(file)
        schema = reader.schema_arrow
        if reader.metadata.num_rows > MAX_ROWS:
            raise source.error(f"there are more than {MAX_ROWS:,} rows", "Keep the longest, and some others.")
    else:
        reader = ipc.open_file(file) if magic == b"ARROW1" else ipc.open_stream(file)
        schema = reader.schema
    paths = dict(_leaves(schema))
    fields, columns = list(paths), []
    source.filled_columns.update(schema.names)
    for index in range(len(source.wanted)):
        if not (located := names.locate(source, fields, index)):
            raise names.no_column(source, fields, index)
        place, source.divisors[index] = located
        columns.append(paths[fields[place]])
    id_place = names.id_place(source, fields)
    id_path = None if id_place is None else paths[fields[id_place]]
    if id_path and types.is_nested(_at(schema.empty_table(), id_path).type):
        id_path = paths.get(f"{'.'.join(id_path)}.path")

    if magic.startswith(b"PAR1"):
        needed = {".".join(path) for path in (*columns, id_path) if path}
        batches = reader.iter_batches(_BATCH_ROWS, columns=sorted(needed or fields[:1]))
    else:
        batches = map(reader.get_batch, range(reader.num_record_batches)) if magic == b"ARROW1" else reader
    for whole in batches:
        for start in range(0, whole.num_rows, _BATCH_ROWS):
            batch = whole.slice(start, _BATCH_ROWS)
            ids = _at(batch, id_path).to_pylist() if id_path else [None] * batch.num_rows
            cells = [_cells(source, index, _at(batch, path)) for index, path in enumerate(columns)]
            yield Chunk((), ["" if name is None else str(name) for name in ids], cells)


def _leaves(fields: Any, above: tuple[str, ...] = ()) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each column, and each field of a struct as `column.field`."""
    from pyarrow import types

    for field in fields:
        path = (*above, field.name)
        yield ".".join(path), path
        if types.is_struct(field.type):
            yield from _leaves(field.type, path)


def _at(batch: Any, path: tuple[str, ...]) -> Any:
    from pyarrow import compute

    column = batch.column(path[0])
    return compute.struct_field(column, list(path[1:])) if path[1:] else column


def _holds_words(kind: Any) -> bool:
    """Whether the items of a list are texts or records, which are looked at before they are counted."""
    from pyarrow import types

    return any(
        is_kind(kind) for is_kind in (types.is_string, types.is_large_string, types.is_struct, types.is_dictionary)
    )


def _is_list(kind: Any) -> bool:
    from pyarrow import types

    return any(is_kind(kind) for is_kind in (types.is_list, types.is_large_list, types.is_fixed_size_list))


def _cells(source: LengthFile, index: int, column: Any) -> Any:
    """A column's cells: an array of numbers or of list lengths where that will do, and otherwise Python values."""
    from pyarrow import compute, types

    column = getattr(column, "storage", column)
    kind, wanted = column.type, source.wanted[index]
    if _is_list(kind) and not wanted.is_text and not _holds_words(kind.value_type):
        lengths = compute.list_value_length(column).to_numpy(zero_copy_only=False)
        is_wrapped = _is_list(kind.value_type) and (lengths == 1).all()  # as `measures.py` unwraps a cell
        return _cells(source, index, compute.list_flatten(column)) if is_wrapped else lengths
    if (types.is_integer(kind) or types.is_floating(kind)) and not (wanted.measure or wanted.tokenizer):
        return column.to_numpy(zero_copy_only=False)
    return column.to_pylist()
