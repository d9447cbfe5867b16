model: {factory: 'torchvision.models:convnext_tiny'}
batch_size: 160
inputs:
  x: {shape: [batch, 3, 224, 224]}
targets:
  labels: {shape: [batch], dtype: int64}
loss: cross_entropy
optimizer: {name: adamw}
training: {precision: fp16-mixed}
gpu: {name: rtx-3060, overhead: 115MiB, cudnn_scratch_scale: 0}
