model: {factory: '../../models.py:DeepSpeech2'}
batch_size: 20
dims: {frames: 3265, tokens: 500}
inputs:
  features: {shape: [batch, 1, 161, frames]}
targets:
  labels: {shape: [batch, tokens], dtype: int64}
loss: ctc
optimizer: {name: adamw}
training: {precision: fp16-mixed}
gpu: {name: a100-40gb, cudnn_scratch_scale: 0}
