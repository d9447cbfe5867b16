"""What tracing costs as a model gets deeper."""

import sys
from functools import partial

from benchmarks.bench import JOBS, Bench, Row
from benchmarks.processes import Usage, measure, on_mock
from benchmarks.scripts import config_for
from tools.reference.real.case import case_named

_SCRIPT = JOBS / "scripts" / "layers.py"
_FEW_STEPS, _MORE_TRACED, _MORE_REAL = 5, 25, 205


def _check(bench: Bench, *flags: str, **keys: object) -> Usage:
    return bench.oomcheck(config_for(bench, _SCRIPT, *flags, **keys), "--no-search", "--no-remedies")


def traced_step(bench: Bench) -> list[Row]:
    """The cost of a step is the difference between a run of few steps and one of more."""
    real = (partial(measure, on_mock(_SCRIPT, "--steps", str(steps))) for steps in (_FEW_STEPS, _MORE_REAL))
    ours = (partial(_check, bench, "--steps", str(steps), hollow_calls=False) for steps in (_FEW_STEPS, _MORE_TRACED))
    few_real, more_real, few, more = bench.medians(*real, *ours)
    on_mock_gpu = 1000 * (more_real.wall - few_real.wall) / (_MORE_REAL - _FEW_STEPS)
    traced = 1000 * (more.wall - few.wall) / (_MORE_TRACED - _FEW_STEPS)
    result = f"{traced:.0f} ms a step, {traced / on_mock_gpu:.1f} times the mock GPU's {on_mock_gpu:.1f} ms"
    return [Row.of(f"12 layers: {_MORE_TRACED} traced steps", more, result, "at most 6", traced <= 6 * on_mock_gpu)]


def more_layers(bench: Bench) -> list[Row]:
    few, many = bench.medians(*(partial(_check, bench, "--layers", str(count)) for count in (12, 120)))
    ratio = many.wall / few.wall
    return [Row.of("12 layers", few), Row.of("120 layers", many, f"{ratio:.2f} times as long", "at most 2", ratio <= 2)]


def over_imports(bench: Bench) -> list[Row]:
    imports = partial(measure, [sys.executable, "-c", "from transformers import LlamaForCausalLM; print('done')"])
    alone, check = bench.medians(imports, partial(bench.oomcheck, case_named("large-llama-8b-full")))
    ratio = check.wall / alone.wall
    return [
        Row.of("Importing torch and transformers' Llama", alone),
        Row.of("`large-llama-8b-full`: first run", check, f"{ratio:.2f} times as long", "at most 1.3", ratio <= 1.3),
    ]
