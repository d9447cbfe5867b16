model: {factory: '../../dense_models.py:SmallGPT', output: 1}
batch_size: 30
dims: {seq: 1024}
inputs:
  ids: {shape: [batch, seq], dtype: int64}
  labels: {shape: [batch, seq], dtype: int64}
optimizer: {name: adamw}
training: {precision: bf16-mixed, clip_grad_norm: 1.0}
gpu: {name: rtx-4090, overhead: 480MiB, cudnn_scratch_scale: 0}
