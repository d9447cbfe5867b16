"""`from_pretrained` reads no weights here, and builds the model that the real library would."""

import subprocess
import sys

import pytest

MAKE = """
import diffusers, peft, transformers
settings = transformers.LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=1,
                                    num_attention_heads=2)
transformers.LlamaForCausalLM(settings).save_pretrained("llama")
base = transformers.LlamaForCausalLM.from_pretrained("llama")
peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained("adapter")
blocks = {"block_out_channels": (32,), "down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
unet = diffusers.UNet2DModel(sample_size=8, layers_per_block=1, **blocks)
diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained("pipeline")
"""
LOADS = """
import diffusers, transformers
widened = {"in_channels": 9, "low_cpu_mem_usage": False, "ignore_mismatched_sizes": True}
models = [
    transformers.LlamaForCausalLM.from_pretrained(pretrained_model_name_or_path="llama", device_map={"": "cpu"}),
    transformers.LlamaForCausalLM.from_pretrained("adapter"),
    transformers.AutoModelForCausalLM.from_pretrained("adapter"),
    diffusers.UNet2DModel.from_pretrained(pretrained_model_name_or_path="pipeline", subfolder="unet", **widened),
    diffusers.UNet2DModel.from_pretrained("pipeline/unet", output_loading_info=True)[0],
]
found = [
    sorted((name, tuple(each.shape), each.requires_grad, each.device.type) for name, each in model.named_parameters())
    for model in models
]
"""


@pytest.fixture
def really_loaded(tmp_path):
    for name in ("diffusers", "peft", "accelerate"):
        pytest.importorskip(name)
    code = f"{MAKE}{LOADS}open('found.txt', 'w').write(repr(found))"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True)
    return (tmp_path / "found.txt").read_text()


def test_the_models_are_those_of_the_real_libraries(check_script, really_loaded):
    code = f"""{LOADS}
assert found == {really_loaded}
assert diffusers.UNet2DModel.from_pretrained("pipeline/unet", device_map="cuda").device.type == "cuda"
train(torch.zeros(8, 64))
"""
    result = check_script(code)
    assert result.verdict == "fits", result.reason
