# DPO: the policy trains beside a frozen copy, and each sample is a pair of answers.
model: {huggingface: hf/llama-1b, task: causal-lm}
models:
  reference: {huggingface: hf/llama-1b, task: causal-lm, frozen: true}
batch_size: 2
dims: {length: 1024}
inputs:
  tokens: {shape: [2 * batch, length], dtype: int64}
training: {precision: bf16, gradient_checkpointing: true, step_function: models/dpo.py:step}
gpu: rtx-4090
