import json

import pytest
import torch
from checking import answered, assumes

from oomcheck import InputError

TOKENS = {"shape": ["batch", "tokens"], "dtype": "int64"}


def from_factory(code, **args):
    model = {"model.huggingface": None, "model.factory": code("pretrained")}
    inputs = {"input_ids": TOKENS, "labels": TOKENS}
    return {**model, "inputs": inputs, **{f"model.args.{name}": value for name, value in args.items()}}


def test_a_factory_may_load_move_read_and_compile(net, code, tmp_path):
    torch.save({"width": 512, "model": {"stem.weight": torch.ones(2)}}, tmp_path / "last.pt")
    result = net({"model.factory": code("scripted"), "model.args.path": str(tmp_path / "last.pt")})
    assert result.peak_allocated_bytes == net().peak_allocated_bytes
    assert result.verdict == "fits"


def test_a_missing_checkpoint_is_reported(net, code):
    assert assumes(net({"model.factory": code("resumed"), "model.args.path": "gone.pt"}), "gone.pt is not here")


def test_from_pretrained_needs_no_weights(llama, code):
    assert llama(from_factory(code, use_cache=False)).peak_allocated_bytes == pytest.approx(
        llama().peak_allocated_bytes, rel=0.001
    )


def test_the_attention_of_a_factory_s_model_can_be_chosen(llama, code):
    pytest.importorskip("transformers", "4.54")
    assert assumes(llama({**from_factory(code), "model.attention": "flash_attention_2"}), "flash_attention_2")


def test_remote_code_runs_only_when_the_config_asks(llama, code, tmp_path):
    # The guard would hide a file that the code wrote, so it shows that it ran by ending the process.
    (tmp_path / "own.py").write_text("import os\nos._exit(1)\n")
    working = (
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    job = from_factory(code, folder=str(tmp_path), trust_remote_code=True)
    with pytest.raises(InputError, match="trust_remote_code"):
        llama(job)
    (tmp_path / "own.py").write_text(working)
    assert llama({**job, "model.trust_remote_code": True}).verdict == "fits"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_weights_that_from_pretrained_keeps_in_fp32_count_so(tmp_path, dtype):
    transformers = pytest.importorskip("transformers")
    settings = transformers.T5Config(
        vocab_size=128, d_model=128, d_ff=1024, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    transformers.T5ForConditionalGeneration(settings).save_pretrained(tmp_path)
    load = f"transformers.T5ForConditionalGeneration.from_pretrained({str(tmp_path)!r}, torch_dtype=torch.{dtype})"
    (tmp_path / "train.py").write_text(
        f"import torch, transformers\nmodel = {load}.cuda()\nids = torch.ones(1, 4, dtype=torch.long).cuda()\n"
        "model(ids, labels=ids).loss.backward()"
    )
    result = answered({"command": "python train.py", "folder": str(tmp_path), "gpu": "l4"})
    real = sum(weight.nbytes for weight in eval(load).parameters())
    assert result.breakdown["parameters"] == pytest.approx(real, rel=0.01)
