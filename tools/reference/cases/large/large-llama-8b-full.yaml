model: {huggingface: ../../hf/llama-8b, task: causal-lm}
batch_size: 1
dims: {seq: 2048}
inputs:
  input_ids: {shape: [batch, seq], dtype: int64}
  labels: {shape: [batch, seq], dtype: int64}
optimizer: {name: adamw}
training: {precision: bf16}
gpu: {name: h200, cudnn_scratch_scale: 0}
