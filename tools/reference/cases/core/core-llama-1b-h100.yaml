model: {huggingface: ../../hf/llama-1b, task: causal-lm}
batch_size: 2
dims: {seq: 4096}
inputs:
  input_ids: {shape: [batch, seq], dtype: int64}
  labels: {shape: [batch, seq], dtype: int64}
optimizer:
  name: adamw
  args: {fused: true}
training: {precision: bf16-mixed}
gpu: {name: h100, cudnn_scratch_scale: 0}
