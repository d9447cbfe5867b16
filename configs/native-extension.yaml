# A loss in a native extension, which cannot be traced and need not be installed. Its memory is declared.
model:
  factory: failures/deepspeech.py:DeepSpeech2
  args: {cell: lstm, layers: 5, hidden: 600}
extensions: [models/warp_ctc.py]
batch_size: 32
dims: {frames: 1600, characters: 250}
inputs:
  spectrogram: {shape: [batch, 1, 161, frames]}
targets:
  labels: {shape: [batch, characters], dtype: int32}
loss: models/warp_ctc.py:loss
gpu: rtx-3090
