# Batches filled up to 600 s of audio, as Lhotse and NeMo fill them. The lengths are synthetic.
model:
  factory: failures/deepspeech.py:DeepSpeech2
  args: {cell: lstm, layers: 5, hidden: 600}
dims:
  frames: {min: 1.5, median: 12, max: 35, scale: 100}
  characters: {min: 1.5, median: 12, max: 35, scale: 15}
data: {count: 20000, sampler: dynamic, budget: 600, buckets: 30}
inputs:
  spectrogram: {shape: [batch, 1, 161, frames]}
targets:
  labels: {shape: [batch, characters], dtype: int64}
loss: ctc
gpu: rtx-3090
