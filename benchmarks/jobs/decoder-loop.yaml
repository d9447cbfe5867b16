# Synthetic lengths with about the range of LJSpeech.
model: {factory: "decoder_loop.py:Speaker"}
batch_size: 64
dims:
  frames: {min: 100, median: 580, max: 870}
  letters: {min: 12, median: 102, max: 187}
data: {count: 12500}
inputs:
  text: {shape: [batch, letters], dtype: int64}
  spectrogram: {shape: [batch, frames, 80]}
gpu: rtx-3090
