model:
  factory: ../../models.py:MLP
  args: {width: 8192, depth: 8, classes: 1000}
batch_size: 256
inputs:
  x: {shape: [batch, 8192]}
targets:
  labels: {shape: [batch], dtype: int64}
loss: cross_entropy
optimizer: {name: adam}
gpu: {name: rtx-4090, cudnn_scratch_scale: 0}
