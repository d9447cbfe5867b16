model: {factory: '../../models.py:PackedTagger'}
batch_size: 128
dims: {seq: 400}
inputs:
  words: {shape: [batch, seq], dtype: int64}
  lengths: {lengths_of: seq}
targets:
  labels: {shape: [batch, seq], dtype: int64}
loss: cross_entropy
optimizer: {name: adam}
gpu: {name: rtx-3090, cudnn_scratch_scale: 0}
