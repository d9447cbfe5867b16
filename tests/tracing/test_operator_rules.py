"""Rules that are missing, renamed or switched by a global setting never make a trace silently too low."""

import pytest
from tracing import jobs
from tracing import operator_probes as probes


@pytest.mark.parametrize("table", ["KERNELS", "COMPOSITES", "SPECIAL", "autocast"])
@pytest.mark.parametrize("name", ["aten::renamed", "aten::sum.renamed"])
def test_a_rule_for_an_operator_that_is_gone_fails_by_name(apart, table, name):
    reason = apart(probes.install_with, table, name)
    assert reason.startswith("MissingTarget") and name in reason


def test_an_operator_without_a_rule_is_a_doubt_only_where_it_could_matter(apart):
    _, small = apart(probes.trace, "factorised", "t4", 8)
    _, large = apart(probes.trace, "factorised", "t4", 400)
    _, roomy = apart(probes.trace, "factorised", "a100-80gb", 400)
    assert not small.doubts and not roomy.doubts
    assert any("linalg_cholesky_ex has no memory rule" in guess.what for guess in small.guesses)
    assert "linalg_cholesky_ex" in large.doubts[0].what and "operator_probes.py" in large.doubts[0].what
    assert jobs.holds(small, {"batch": 100}) and not jobs.holds(small, {"batch": 400})
    assert "capacity_bytes" in small.card


def test_an_out_form_has_the_temporaries_of_its_plain_form(apart):
    assert apart(probes.trace, "sorted_into")[0] == [8_000_000, 12_000_255]


def test_a_recording_is_not_reused_under_other_switches(apart):
    sizes, _ = apart(probes.trace, "switches")
    output, workspace, columns = 4 * 2 * 8 * 30 * 30, 4 * (8 * 8 * 9 + 2 * 8 * 32 * 32), 4 * 8 * 9 * 30 * 30
    assert sizes.count(output) == 3 and sizes.count(workspace) == 2 and sizes.count(columns) == 1
    assert sizes.count(24 * (output + 4 * 2 * 8 * 32 * 32)) == 1
    assert sizes.count(4 * 70 * 50) == 1
    assert sizes[-2:] == [8 * 1001, 4 * 1001]


def test_masked_scatter_takes_a_source_smaller_than_its_mask(apart):
    sizes, traced = apart(probes.trace, "placeholders")
    assert 4 * 8 * 16 * 64 in sizes and 8 * 3 * 8 * 16 * 64 in sizes
    assert not traced.doubts and not traced.pinned


def test_an_encoder_that_drops_padding_makes_no_matrix_of_scores(apart):
    sizes, traced = apart(probes.trace, "padded_encoder")
    assert 4 * 8 * 512 * 128 in sizes and 4 * 8 * 4 * 512 * 512 not in sizes
    assert not traced.doubts and any("drops padding" in guess.what for guess in traced.guesses)


@pytest.mark.parametrize("name", ["strided_nested", "jagged"])
def test_other_nested_tensors_are_refused_by_name(apart, name):
    assert "nested tensor" in apart(probes.trace, name)
