model: {factory: '../../speech_models.py:Conformer', args: {layers: 2}}
batch_size: 32
dims:
  frames: {column: duration, scale: 100}
  tokens: {column: tokens}
data: {file: ../../synthetic/utterances.csv, sampler: sortagrad, epochs: 2, exact_order: true}
inputs:
  features: {shape: [batch, frames, 80]}
targets:
  labels: {shape: [batch, tokens], dtype: int64}
loss: ctc
optimizer: {name: adamw}
training: {precision: fp16-mixed}
gpu: {name: v100-32gb, cudnn_scratch_scale: 0}
