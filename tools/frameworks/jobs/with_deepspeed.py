"""ZeRO 2 with DeepSpeed's own engine."""

import deepspeed
import torch
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("model")
config = {"train_micro_batch_size_per_gpu": 8, "bf16": {"enabled": True}, "zero_optimization": {"stage": 2}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
for (tokens,) in DataLoader(TensorDataset(torch.ones(128, 512, dtype=torch.long)), 8):
    tokens = tokens.to(engine.device)
    engine.backward(engine(input_ids=tokens, labels=tokens).loss)
    engine.step()
