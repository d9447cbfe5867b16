from hypothesis import given, settings
from hypothesis import strategies as st

from oomcheck.meta.symbolic.algebra import Algebra, NodeTable
from oomcheck.trace.evaluate import SCALAR, Expressions

PLAIN = {**SCALAR, "sub": lambda a, b: a - b}
OPERATORS = st.sampled_from(["add", "sub", "mul", "floordiv", "mod", "min", "max", "lt", "eq"])
TREES = st.recursive(st.integers(1, 9) | st.sampled_from("ab"), lambda t: st.tuples(OPERATORS, t, t), max_leaves=8)
SHAPES = st.fixed_dictionaries({"a": st.integers(1, 500), "b": st.integers(1, 500)})


def build(algebra, tree, shape):
    if isinstance(tree, tuple):
        return algebra.apply(tree[0], *(build(algebra, branch, shape) for branch in tree[1:]))
    return algebra.number(tree) if isinstance(tree, int) else algebra.symbol(tree, shape[tree])


def compute(tree, shape):
    """None where it divides by zero, as no size does."""
    if not isinstance(tree, tuple):
        return shape.get(tree, tree)
    a, b = (compute(branch, shape) for branch in tree[1:])
    return None if None in (a, b) or (tree[0] in ("floordiv", "mod") and not b) else int(PLAIN[tree[0]](a, b))


@settings(derandomize=True, deadline=None, max_examples=300)
@given(TREES, SHAPES, SHAPES)
def test_a_written_expression_has_the_right_value_at_other_shapes(tree, traced, other):
    expression, table = build(Algebra(), tree, traced), NodeTable()
    index = table.index(expression)
    assert compute(tree, traced) in (None, expression.hint)
    assert compute(tree, other) in (None, *Expressions(table.nodes, [index]).at(other))


def test_an_equality_that_always_holds_leaves_no_guard():
    algebra = Algebra()
    a, b = algebra.symbol("a", 4), algebra.symbol("b", 4)
    assert algebra.guard(algebra.apply("eq", algebra.apply("floordiv", algebra.apply("mul", a, b), b), a))
    assert not algebra.guards
    assert algebra.guard(algebra.apply("eq", a, b))
    assert [guard.evaluate({"a": 4, "b": 5}) for guard in algebra.guards] == [0]
