model: {factory: '../../speech_models.py:Conformer'}
batch_size: 32
dims: {frames: 1600, tokens: 60}
inputs:
  features: {shape: [batch, frames, 80]}
targets:
  labels: {shape: [batch, tokens], dtype: int64}
loss: ctc
optimizer: {name: adamw}
training: {precision: fp16-mixed, clip_grad_norm: 5.0}
gpu: {name: v100-16gb, cudnn_scratch_scale: 0}
