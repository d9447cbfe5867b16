# A Python loop over the frames, in a sorted epoch that overflows in its tail.
model: {factory: '../../../../benchmarks/jobs/decoder_loop.py:Speaker'}
batch_size: 24
dims:
  frames: {column: duration, scale: 8}
  letters: 150
data: {file: ../../synthetic/utterances.csv, sampler: sorted}
inputs:
  text: {shape: [batch, letters], dtype: int64}
  spectrogram: {shape: [batch, frames, 80]}
gpu: {name: rtx-3070, memory: 480MiB, overhead: 0MiB, margin: 0, cudnn_scratch_scale: 0}
