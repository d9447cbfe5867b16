model: {factory: '../../models.py:SpeechEncoder'}
batch_size: 64
dims:
  frames: {column: 'duration[ms]', scale: 0.1}
  tokens: {column: 'duration[ms]', scale: 0.004}
data: {file: ../../lengths/commonvoice-ps-clip_durations.tsv, sampler: shuffled, seed: 101}
inputs:
  features: {shape: [batch, 80, frames]}
targets:
  labels: {shape: [batch, tokens], dtype: int64}
loss: ctc
optimizer: {name: adamw}
training: {precision: bf16-mixed}
gpu: {name: a100-40gb, memory: 40339MiB, overhead: 0MiB, margin: 0, cudnn_scratch_scale: 0}
