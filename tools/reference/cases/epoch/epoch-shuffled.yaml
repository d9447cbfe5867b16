model: {factory: '../../models.py:SpeechEncoder'}
batch_size: 16
dims:
  frames: {column: duration, scale: 100}
  tokens: {column: duration, scale: 4}
data: {file: ../../lengths/librispeech-dev-clean.csv, sampler: shuffled, epochs: 2}
inputs:
  features: {shape: [batch, 80, frames]}
targets:
  labels: {shape: [batch, tokens], dtype: int64}
loss: ctc
optimizer: {name: adamw}
training: {precision: bf16-mixed}
gpu: {name: a100-80gb, cudnn_scratch_scale: 0}
