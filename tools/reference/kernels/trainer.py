"""The Hugging Face Trainer compiles a small Llama."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8, "num_hidden_layers": 1}
model = LlamaForCausalLM(LlamaConfig(vocab_size=16384, use_cache=False, **sizes))
arguments = TrainingArguments(
    "out", per_device_train_batch_size=16, max_steps=4, bf16=True, torch_compile=True, save_strategy="no"
)
samples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(16384, (64, 512))]
Trainer(model=model, args=arguments, train_dataset=samples).train()
