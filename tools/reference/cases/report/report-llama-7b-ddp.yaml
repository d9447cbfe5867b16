model: {huggingface: ../../hf/llama-7b, task: causal-lm}
batch_size: 1
dims: {seq: 512}
inputs:
  input_ids:
    shape: [batch, seq]
    dtype: int64
  labels:
    shape: [batch, seq]
    dtype: int64
optimizer: {name: adamw}
distributed: {strategy: ddp, world_size: 8}
gpu: {name: a100-40gb}
