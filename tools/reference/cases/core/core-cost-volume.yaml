model: {factory: '../../models.py:CostVolume'}
batch_size: 1
inputs:
  volume: {shape: [batch, 64, 72, 80, 312]}
targets:
  labels: {shape: [batch, 320, 1248]}
loss: mse
optimizer: {name: adamw}
gpu: {name: rtx-3090, cudnn_scratch_scale: 0}
