"""ZeRO by the real DeepSpeed. Its peaks on the mock GPU are the answers of the `zero*.yaml` configs."""

import argparse

import deepspeed
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

parser = argparse.ArgumentParser()
parser.add_argument("--stage", type=int)
parser.add_argument("--bucket", type=float, default=5e8)
parser.add_argument("--live", type=float, default=1e9)
parser.add_argument("--offload", action="store_true")
options = parser.parse_args()

zero = {"stage": options.stage, "reduce_bucket_size": options.bucket}
if options.offload:
    zero["offload_optimizer"] = {"device": "cpu"}
if options.stage == 3:
    zero |= {"stage3_max_live_parameters": options.live, "stage3_max_reuse_distance": options.live}
config = {
    "train_micro_batch_size_per_gpu": 2,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-5}},
    "zero_optimization": zero,
}
sizes = LlamaConfig(
    hidden_size=1024, intermediate_size=4096, num_hidden_layers=6, num_attention_heads=8, use_cache=False
)
deepspeed.init_distributed()
with deepspeed.zero.Init(config_dict_or_path=config, enabled=options.stage == 3):
    model = AutoModelForCausalLM.from_config(sizes, dtype=torch.bfloat16)
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
for _ in range(3):
    tokens = torch.ones(2, 512, dtype=torch.int64, device=engine.device)
    engine.backward(engine(input_ids=tokens, labels=tokens).loss)
    engine.step()
