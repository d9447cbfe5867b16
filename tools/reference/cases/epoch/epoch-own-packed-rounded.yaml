model: {factory: '../../speech_models.py:PackedListener'}
batch_size: 24
dims:
  frames: {column: duration, scale: 100}
  tokens: {column: tokens}
data: {file: ../../synthetic/utterances.csv, sampler: shuffled, seed: 7, epochs: 2, exact_order: true, drop_last: true}
inputs:
  features: {shape: [batch, frames, 80]}
  lengths: {lengths_of: frames}
targets:
  labels: {shape: [batch, tokens], dtype: int64}
loss: ctc
optimizer: {name: sgd, args: {momentum: 0.9}}
gpu: {name: rtx-3090, allocator: 'roundup_power2_divisions:4', cudnn_scratch_scale: 0}
