model: {huggingface: ../../hf/mistral-4-layers, task: causal-lm}
batch_size: 4
dims: {seq: 2048}
inputs:
  input_ids: {shape: [batch, seq], dtype: int64}
  labels: {shape: [batch, seq], dtype: int64}
optimizer: {name: adamw}
training: {precision: bf16, gradient_checkpointing: true}
gpu: {name: l40s, cudnn_scratch_scale: 0}
