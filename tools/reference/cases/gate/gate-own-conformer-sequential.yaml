model: {factory: '../../speech_models.py:Conformer', args: {layers: 2}}
batch_size: 64
dims:
  frames: {column: duration, scale: 100}
  tokens: {column: tokens}
data: {file: ../../synthetic/utterances.csv, sampler: sequential}
inputs:
  features: {shape: [batch, frames, 80]}
targets:
  labels: {shape: [batch, tokens], dtype: int64}
loss: ctc
optimizer: {name: adamw}
training: {precision: fp16-mixed}
gpu: {name: rtx-2060, overhead: 135MiB, cudnn_scratch_scale: 0}
