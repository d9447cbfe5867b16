model: {huggingface: ../../hf/llama-8b, task: causal-lm}
batch_size: 2
dims: {seq: 4096}
inputs:
  input_ids: {shape: [batch, seq], dtype: int64}
  labels: {shape: [batch, seq], dtype: int64}
optimizer: {name: adamw}
training: {precision: bf16, gradient_checkpointing: true}
distributed:
  strategy: fsdp
  world_size: 8
  wrap: [LlamaDecoderLayer]
gpu: {name: h100, cudnn_scratch_scale: 0}
