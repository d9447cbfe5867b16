model: {factory: '../../dense_models.py:SmallGPT', output: 1}
batch_size: 12
dims: {seq: 1024}
inputs:
  ids: {shape: [batch, seq], dtype: int64}
  labels: {shape: [batch, seq], dtype: int64}
optimizer: {name: adamw, args: {fused: true}}
training: {precision: bf16-mixed, gradient_accumulation: 3, clip_grad_norm: 1.0}
gpu: {name: h100, cudnn_scratch_scale: 0}
