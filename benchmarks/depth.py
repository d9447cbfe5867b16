"""What tracing costs as a model gets deeper."""

import sys
from functools import partial

from benchmarks.bench import JOBS, Bench, Row
from benchmarks.processes import measure
from benchmarks.scripts import config_for, cost_of_a_step, verdict_of
from tools.reference.real.case import case_named

_SCRIPT = "layers.py"
_TRACED_STEPS, _REAL_STEPS = 25, 205


def traced_step(bench: Bench) -> list[Row]:
    cost = cost_of_a_step(bench, _SCRIPT, _REAL_STEPS, _TRACED_STEPS, "--counts-steps")
    result = f"{cost.ours:.0f} ms a step, {cost.ratio:.1f} times the mock GPU's {cost.real:.1f} ms"
    return [Row.of(f"12 layers: {_TRACED_STEPS} traced steps", cost.usage, result, "at most 6", cost.ratio <= 6)]


def more_layers(bench: Bench) -> list[Row]:
    few, many = bench.medians(*(partial(verdict_of, bench, _SCRIPT, "--layers", str(count)) for count in (12, 120)))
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


def sharded(bench: Bench) -> list[Row]:
    script = JOBS / "scripts" / "sharded.py"
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", "4", str(script)]
    config = config_for(bench, script, command=command, gpu="4xa100-80gb")
    set_up = partial(measure, [sys.executable, str(script), "--set-up-only"])
    alone, check = bench.medians(set_up, partial(bench.oomcheck, config, "--no-search", "--no-remedies"))
    ratio = check.wall / alone.wall
    return [
        Row.of("Llama 7B under the Trainer and FSDP: its imports and set-up", alone),
        Row.of("Its verdict", check, f"{ratio:.1f} times as long", "at most 3", ratio <= 3),
    ]
