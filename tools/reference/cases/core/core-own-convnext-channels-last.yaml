model: {factory: 'torchvision.models:convnext_tiny'}
batch_size: 64
inputs:
  x: {shape: [batch, 3, 224, 224]}
targets:
  labels: {shape: [batch], dtype: int64}
loss: cross_entropy
optimizer: {name: adamw}
training: {precision: bf16-mixed, channels_last: true, clip_grad_norm: 1.0}
gpu: {name: a100-40gb, cudnn_scratch_scale: 0}
