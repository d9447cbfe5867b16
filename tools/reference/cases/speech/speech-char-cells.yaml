model: {factory: '../../models.py:CharCells'}
batch_size: 10
dims: {seq: 1200}
inputs:
  text: {shape: [batch, seq], dtype: int64}
targets:
  labels: {shape: [batch, seq], dtype: int64}
loss: cross_entropy
optimizer: {name: adam}
gpu: {name: rtx-3070, cudnn_scratch_scale: 0}
