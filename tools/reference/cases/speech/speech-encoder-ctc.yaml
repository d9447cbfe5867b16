model:
  factory: ../../models.py:SpeechEncoder
  args: {classes: 5000}
batch_size: 32
dims: {frames: 3000, tokens: 150}
inputs:
  features: {shape: [batch, 80, frames]}
targets:
  labels: {shape: [batch, tokens], dtype: int64}
loss: ctc
optimizer: {name: adamw}
training: {precision: bf16-mixed}
gpu: {name: a100-40gb, cudnn_scratch_scale: 0}
