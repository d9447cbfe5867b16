model: {factory: '../../speech_models.py:WordModel', args: {kind: RNN}}
batch_size: 48
dims: {seq: 200}
inputs:
  words: {shape: [batch, seq], dtype: int64}
targets:
  labels: {shape: [batch, seq], dtype: int64}
loss: cross_entropy
optimizer: {name: adam}
gpu: {name: t4, cudnn_scratch_scale: 0}
