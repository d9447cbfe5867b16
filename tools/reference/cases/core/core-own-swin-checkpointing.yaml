model: {factory: 'torchvision.models:swin_t'}
batch_size: 64
inputs:
  x: {shape: [batch, 3, 224, 224]}
targets:
  labels: {shape: [batch], dtype: int64}
loss: cross_entropy
optimizer: {name: adamw}
training: {precision: fp16-mixed, gradient_checkpointing: [SwinTransformerBlock]}
gpu: {name: v100-16gb, cudnn_scratch_scale: 0}
