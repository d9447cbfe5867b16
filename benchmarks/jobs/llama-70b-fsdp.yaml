model: {huggingface: llama-70b, task: causal-lm}
batch_size: 1
dims: {seq: 4096}
inputs:
  input_ids: {shape: [batch, seq], dtype: int64}
  labels: {shape: [batch, seq], dtype: int64}
optimizer: {name: adamw}
training: {precision: bf16, gradient_checkpointing: true}
distributed:
  strategy: fsdp
  world_size: 64
  wrap: [LlamaDecoderLayer]
gpu: h100
