model: {factory: '../../speech_models.py:WordModel', args: {kind: LSTM}}
batch_size: 64
dims: {seq: 140}
inputs:
  words: {shape: [batch, seq], dtype: int64}
targets:
  labels: {shape: [batch, seq], dtype: int64}
loss: cross_entropy
optimizer: {name: sgd}
training: {precision: bf16-mixed, clip_grad_norm: 0.25}
gpu: {name: a100-40gb, cudnn_scratch_scale: 0}
