model: {factory: '../../speech_models.py:WordModel', args: {kind: GRU}}
batch_size: 128
dims: {seq: 200}
inputs:
  words: {shape: [batch, seq], dtype: int64}
targets:
  labels: {shape: [batch, seq], dtype: int64}
loss: cross_entropy
optimizer: {name: adam}
gpu: {name: t4, overhead: 135MiB, cudnn_scratch_scale: 0}
