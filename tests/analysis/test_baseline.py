import json
from dataclasses import replace

import pytest
from analysis.toy import KIB, MIB, check, config

from oomcheck.errors import InputError
from oomcheck.result.baseline import MaxGrowth, compare, load_baseline


def test_growth_is_traced_to_its_category_and_module(tmp_path):
    (path := tmp_path / "old.json").write_text(json.dumps(check(config()).to_dict()))
    baseline, result = load_baseline(path), check(config(width=80 * KIB))
    comparison = compare(result, baseline)
    assert comparison.growth == pytest.approx(32 / 456)
    assert [(each.name, each.bytes) for each in comparison.categories] == [("activations", 32 * MIB)]
    assert [(each.name, each.bytes) for each in comparison.modules] == [("layers.*", 32 * MIB)]
    assert not comparison.exceeded
    exceeded = {text: compare(result, baseline, MaxGrowth.parse(text)).exceeded for text in ("5%", "8%", "0", "32MiB")}
    assert exceeded == {"5%": True, "8%": False, "0": True, "32MiB": False}


def test_a_config_finds_its_own_report_from_another_checkout():
    small, large = check(config()), check(config(layers=5))
    baseline = [replace(small, config="/ci/a/job.yaml").to_dict(), replace(large, config="/ci/b/job.yaml").to_dict()]
    assert compare(replace(large, config="/home/b/job.yaml"), baseline).growth == 0
    with pytest.raises(InputError, match="no report of this config"):
        compare(replace(large, config="/home/new.yaml"), baseline)


def test_unknown_has_nothing_to_compare():
    unknown, known = check(config(refuses_batch=8)), check(config())
    assert compare(unknown, [known.to_dict()]) is None
    with pytest.raises(InputError, match="no figures"):
        compare(known, [unknown.to_dict()])


@pytest.mark.parametrize(
    "text",
    [None, "", "{", "[]", "7", '{"schema_version": 9}', '{"schema_version": 1, "modules": {"a": "b"}}', "[" * 10**5],
    ids=range(8),
)
def test_a_bad_baseline_is_bad_input(tmp_path, text):
    if text is not None:
        (tmp_path / "old.json").write_text(text)
    with pytest.raises(InputError, match="baseline"):
        load_baseline(tmp_path / "old.json")


@pytest.mark.parametrize("text", ["", "5", "0.05", "-5%", "much"])
def test_a_growth_needs_a_unit(text):
    with pytest.raises(InputError, match="5%"):
        MaxGrowth.parse(text)
