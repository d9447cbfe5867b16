model: {factory: '../../models.py:DeepSpeech2'}
batch_size: 20
dims:
  frames: {column: duration, scale: 100}
  tokens: {column: duration, scale: 15}
data: {file: ../../lengths/librispeech-dev-clean.csv, sampler: sorted}
inputs:
  features: {shape: [batch, 1, 161, frames]}
targets:
  labels: {shape: [batch, tokens], dtype: int64}
loss: ctc
optimizer:
  name: sgd
  args: {momentum: 0.9}
gpu: {name: rtx-3070, memory: 4096MiB, overhead: 0MiB, margin: 0, cudnn_scratch_scale: 0}
