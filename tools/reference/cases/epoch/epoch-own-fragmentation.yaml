model: {factory: '../../speech_models.py:Conformer', args: {layers: 2}}
batch_size: 24
dims:
  frames: {column: duration, scale: 100}
  tokens: {column: tokens}
data: {file: ../../synthetic/utterances.csv, sampler: sorted}
inputs:
  features: {shape: [batch, frames, 80]}
targets:
  labels: {shape: [batch, tokens], dtype: int64}
loss: ctc
optimizer: {name: adamw}
gpu: {name: rtx-3070, overhead: 0MiB, margin: 0, cudnn_scratch_scale: 0}
