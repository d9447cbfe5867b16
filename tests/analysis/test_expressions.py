import random

import pytest

from oomcheck.trace.evaluate import SCALAR, Expressions, as_columns


@pytest.mark.parametrize("seed", range(40))
def test_many_shapes_at_once_give_what_each_gives_alone(seed):
    rng = random.Random(seed)
    nodes = [("symbol", "batch"), ("symbol", "frames"), *(("const", value) for value in (0, 1, -3, 512, 2**40))]
    for _ in range(25):
        kind = rng.choice(list(SCALAR))
        nodes.append((kind, *(rng.randrange(len(nodes)) for _ in range({"not": 1, "if": 3}.get(kind, 2)))))
    shapes = [{"batch": rng.randint(1, 2**20), "frames": rng.randint(1, 2**30)} for _ in range(12)]
    expressions = Expressions(nodes, range(len(nodes)))
    assert expressions.over(as_columns(shapes)).T.tolist() == [
        list(map(float, expressions.at(shape))) for shape in shapes
    ]
