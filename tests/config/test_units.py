import random

import pytest

from oomcheck.errors import InputError
from oomcheck.units import format_bytes, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [("24GiB", 24 * 2**30), ("24 GB", 24 * 10**9), ("500mib", 500 * 2**20), ("1.5G", 15 * 10**8), (512, 512), ("0", 0)],
)
def test_parse(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "GiB", "-1GiB", "1,5GiB", "1e3", "24 GiBs", "nan", "9" * 5000, True])
def test_not_a_size(text):
    with pytest.raises(InputError, match="not a size"):
        parse_size(text)


@pytest.mark.parametrize(("size", "text"), [(512, "512 B"), (1.5 * 2**20, "1.50 MiB"), (2**30 - 1, "1.00 GiB")])
def test_format(size, text):
    assert format_bytes(size) == text


def test_what_is_printed_reads_back():
    rng = random.Random(0)
    for _ in range(2000):
        size = rng.randrange(2 ** rng.randint(1, 50))
        assert parse_size(format_bytes(size)) == pytest.approx(size, rel=0.005)


def test_any_text_is_a_size_or_an_input_error():
    rng, sizes = random.Random(0), []
    for _ in range(3000):
        try:
            sizes.append(parse_size("".join(rng.choices("0123456789. -eGgiMBb,²\n", k=rng.randint(0, 6)))))
        except InputError as error:
            assert error.remedy
    assert sizes
    assert all(isinstance(size, int) and size >= 0 for size in sizes)
