model: {factory: 'torchvision.models:mobilenet_v3_large'}
batch_size: 128
inputs:
  x: {shape: [batch, 3, 224, 224]}
targets:
  labels: {shape: [batch], dtype: int64}
loss: cross_entropy
optimizer: {name: rmsprop, args: {momentum: 0.9}}
training: {precision: fp16-mixed, ema: true, zero_grad: before_forward}
gpu: {name: t4, cudnn_scratch_scale: 0}
