# deepspeech.pytorch at 8 kHz. A tempo of 0.85 makes a clip 1.176 times as long as it is on disk.
# The lengths are synthetic, with about the count and range of TED-LIUM.
model:
  factory: deepspeech.py:DeepSpeech2
  args: {bins: 81, cell: lstm, layers: 4, hidden: 400, second_stride: [2, 1]}
batch_size: 8
dims:
  frames: {min: 1, median: 6, max: 30, scale: 100, stretch: 1.176}
  characters: {min: 1, median: 6, max: 30, scale: 15}
data: {count: 90980, sampler: sorted}
inputs:
  spectrogram: {shape: [batch, 1, 81, frames]}
targets:
  labels: {shape: [batch, characters], dtype: int64}
loss: ctc
optimizer: {name: sgd, args: {lr: 3e-4, momentum: 0.9, nesterov: true}}
training: {clip_grad_norm: 400, keep_output: until_step_end}
gpu: gtx-1070
