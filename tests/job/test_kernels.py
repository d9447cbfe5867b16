import json
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
from checking import MIB, assumes

from oomcheck import InputError
from oomcheck.config import load_config
from oomcheck.trace.format import Action
from oomcheck.tracing.compiler import triton_kernels

KERNELS = Path(__file__).with_name("triton_models.py")
LORA = {"model.lora": {"r": 8, "target_modules": ["q_proj"]}}


@pytest.mark.skipif(not find_spec("triton"), reason="a CPU build of torch has no Triton")
def test_the_autotuner_takes_its_flush_buffer_and_a_copy(net):
    result = net({"model.factory": f"{KERNELS}:Tuned", "batch_size": 16384})
    batch = 16384 * 512 * 4
    assert result.verdict == "fits"
    assert result.peak_allocated_bytes == pytest.approx(256 * MIB + 2 * batch + MIB, abs=MIB)


@pytest.mark.parametrize(("source", "doubts"), [("fast = is_triton_available()", 1), ("# no Triton here", 0)])
def test_code_that_looks_for_a_missing_triton_is_a_doubt(tmp_path, monkeypatch, source, doubts):
    (tmp_path / "loss.py").write_text(source)
    allocation = SimpleNamespace(site=SimpleNamespace(line=f"{tmp_path / 'loss.py'}:1"))
    monkeypatch.setitem(sys.modules, "triton", None)
    recorder = SimpleNamespace(programs=[[], [(Action.ALLOCATE, allocation)]])
    assert len(triton_kernels.doubts_if_missing(recorder)) == doubts


def test_flash_attn_needs_no_package(net):
    job = {"model.factory": f"{KERNELS}:Attention", "batch_size": 8192, "training.precision": "bf16"}
    direct, built_in = (net({**job, "model.args.flash": flash}) for flash in (True, False))
    assert direct.peak_allocated_bytes == pytest.approx(built_in.peak_allocated_bytes, rel=0.02)
    assert assumes(direct, "flash-attn")


@pytest.mark.skipif(find_spec("flash_attn"), reason="it is installed")
def test_an_optional_import_of_flash_attn_fails_as_it_would(net):
    assert net({"model.factory": f"{KERNELS}:optional_flash"}).run.parameters == 3 * 512**2


def test_a_quantised_model_is_cut_from_one_block_whose_holes_stay(llama):
    words = 65536
    result = llama(
        {
            **LORA,
            "model.quantization": "nf4",
            "training.precision": "fp32",
            "model.args.vocab_size": words,
            "dims.tokens": 8,
        }
    )
    half_embedding = 2 * words * 2048
    assert result.peak_reserved_bytes > result.breakdown["parameters"] + half_embedding


def test_a_chunked_loss_never_holds_all_logits(llama):
    job = {"model.args.vocab_size": 65536, "batch_size": 32}
    whole, chunked = llama(job), llama({**job, "training.loss_chunks": 8})
    assert whole.breakdown["loss"] >= 8 * 32 * 256 * 65536
    assert chunked.peak_allocated_bytes < whole.peak_allocated_bytes - 8 * 32 * 256 * 65536
    assert chunked.verdict == "fits"


def deepspeed_job(folder, **zero):
    given = {"bf16": {"enabled": "auto"}, "gradient_accumulation_steps": 4, "train_micro_batch_size_per_gpu": "auto"}
    (folder / "ds.json").write_text(json.dumps({**given, "zero_optimization": zero}))
    return {"distributed": {"deepspeed": str(folder / "ds.json"), "world_size": 4}}


def test_a_deepspeed_file_gives_the_keys_that_the_config_lacks(tmp_path):
    zero = {"offload_optimizer": {"device": "cpu"}, "stage3_max_live_parameters": 1e6, "stage3_max_reuse_distance": 2e6}
    job = {
        "model": {"huggingface": "gpt2", "task": "causal-lm"},
        "dims": {"tokens": 8},
        "gpu": "t4",
        "batch_size": 3,
        **deepspeed_job(tmp_path, stage=3, **zero),
    }
    settings = load_config(job).settings
    ranks = settings.distributed
    assert (ranks.strategy, ranks.cpu_offload, ranks.offload_parameters) == ("zero3", True, False)
    assert (ranks.max_live_parameters, settings.batch_size, settings.training.gradient_accumulation) == (2e6, 3, 4)
    with pytest.raises(InputError, match="no ZeRO stage"):
        load_config({**job, **deepspeed_job(tmp_path, stage=0)})


@pytest.mark.parametrize(
    "given",
    [{}, {"gradient_accumulation_steps": 4}, {"train_micro_batch_size_per_gpu": 2}],
    ids=["alone", "steps", "size"],
)
def test_a_deepspeed_file_with_a_total_batch_is_read_as_deepspeed_reads_it(tmp_path, given):
    config = pytest.importorskip("deepspeed.runtime.config")
    names = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
    given = {"train_batch_size": 256, "zero_optimization": {"stage": 2}, **given}
    real = SimpleNamespace(world_size=8, **{name: given.get(name) for name in names})
    config.DeepSpeedConfig._set_batch_related_parameters(real)
    (tmp_path / "ds.json").write_text(json.dumps(given))
    ranks = {"deepspeed": str(tmp_path / "ds.json"), "world_size": 8}
    job = {"model": {"huggingface": "gpt2", "task": "causal-lm"}, "dims": {"tokens": 8}, "distributed": ranks}
    settings = load_config(job).settings
    assert settings.batch_size == real.train_micro_batch_size_per_gpu
    assert settings.training.gradient_accumulation == real.gradient_accumulation_steps


def test_an_automatic_bucket_is_the_hidden_size_squared(llama, tmp_path):
    job = deepspeed_job(tmp_path, stage=2, reduce_bucket_size="auto")
    assert assumes(llama(job, by_rules=True), f"{2048**2:,} elements")


def test_offload_takes_the_norm_in_fp64_on_the_card(net):
    job = {"model.args": {"width": 2048, "depth": 4}, "training.precision": "bf16"}
    ranks = {"strategy": "zero2", "world_size": 2, "reduce_bucket_size": 1e6, "cpu_offload": True}
    assert net({**job, "distributed": ranks}, by_rules=True).breakdown["workspace"] >= 8 * 4 * 2048**2
