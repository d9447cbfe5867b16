model: {factory: '../../speech_models.py:Speller'}
batch_size: 32
dims: {frames: 400, tokens: 40}
inputs:
  features: {shape: [batch, frames, 80]}
  tokens: {shape: [batch, tokens], dtype: int64}
targets:
  labels: {shape: [batch, tokens], dtype: int64}
loss: cross_entropy
optimizer: {name: adam}
gpu: {name: rtx-4090, cudnn_scratch_scale: 0}
