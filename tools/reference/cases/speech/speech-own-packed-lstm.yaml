model: {factory: '../../speech_models.py:PackedListener'}
batch_size: 32
dims: {frames: 1200, tokens: 80}
inputs:
  features: {shape: [batch, frames, 80]}
  lengths: {lengths_of: frames}
targets:
  labels: {shape: [batch, tokens], dtype: int64}
loss: ctc
optimizer: {name: adadelta}
gpu: {name: rtx-3090, cudnn_scratch_scale: 0}
