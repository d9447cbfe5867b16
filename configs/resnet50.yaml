# ResNet-50 on ImageNet-sized images, in mixed precision.
model: {factory: torchvision.models:resnet50}
batch_size: 128
inputs:
  x: {shape: [batch, 3, 224, 224]}
targets:
  labels: {shape: [batch], dtype: int64}
loss: cross_entropy
optimizer: {name: sgd, args: {lr: 0.1, momentum: 0.9}}
training: {precision: bf16-mixed}
gpu: rtx-3090
