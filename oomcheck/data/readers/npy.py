"""NumPy's `.npy`: a vector of lengths, a matrix with numbered columns, or records with named ones."""

from collections.abc import Iterator

import numpy as np

from oomcheck.config.limits import MAX_ROWS
from oomcheck.data.readers import names
from oomcheck.data.readers.length_file import Chunk, LengthFile
from oomcheck.errors import InputError

_CHUNK_ROWS = 2**16


def read_npy(source: LengthFile) -> Iterator[Chunk]:
    try:
        array = np.lib.format.open_memmap(source.path, "r")
    except Exception as error:
        remedy = "Save an array of numbers with numpy.save, and do not compress it. Pickled objects are never loaded."
        raise source.error(f"cannot read the array: {error}", remedy) from None
    if array.ndim not in (1, 2) or len(array) > MAX_ROWS:
        raise source.error(f"the array has the shape {array.shape}", f"Save up to {MAX_ROWS:,} rows, one a sample.")
    columns = [_column(source, array, index) for index in range(len(source.wanted))]
    for start in range(0, len(array), _CHUNK_ROWS):
        count = min(_CHUNK_ROWS, len(array) - start)
        yield Chunk((), [""] * count, [np.asarray(column[start : start + count]) for column in columns])


def _column(source: LengthFile, array: np.ndarray, index: int) -> np.ndarray:
    wanted = source.wanted[index]
    if wanted.measure == "items" and array.ndim == 2:
        return np.full(len(array), array.shape[1])
    if wanted.measure or wanted.tokenizer:
        raise InputError(f"{source.path} holds numbers, which need no measuring", "Remove `measure`.", key=wanted.key)
    if array.dtype.names or array.shape[1:] not in ((), (1,)):
        fields = array.dtype.names or [str(place) for place in range(min(array.shape[1], 1000))]
        if not (located := names.locate(source, fields, index)):
            raise names.no_column(source, fields, index)
        place, source.divisors[index] = located
        column = array[fields[place]] if array.dtype.names else array[:, place]
    else:
        names.check_one_column(source)
        column = array
    if column.dtype.kind not in "iuf" or column.size != len(array):
        raise source.error(f"the array holds {column.dtype}, and not a number a row", "Save the lengths as numbers.")
    return column.reshape(-1)
