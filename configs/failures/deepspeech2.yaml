# DeepSpeech2 on clips sorted shortest first: the epoch starts well and runs out of memory near its end.
# The lengths are synthetic, with the count and range of LibriSpeech's dev-clean.
model: {factory: deepspeech.py:DeepSpeech2}
batch_size: 20
dims:
  frames: {min: 1.4, median: 5.9, max: 32.6, scale: 100}
  characters: {min: 1.4, median: 5.9, max: 32.6, scale: 15}
data: {count: 2703, sampler: sorted}
inputs:
  spectrogram: {shape: [batch, 1, 161, frames]}
targets:
  labels: {shape: [batch, characters], dtype: int64}
loss: ctc
optimizer: {name: sgd, args: {lr: 3e-4, momentum: 0.9, nesterov: true}}
training: {clip_grad_norm: 400}
gpu: gtx-1080
