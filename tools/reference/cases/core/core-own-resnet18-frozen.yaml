model: {factory: 'torchvision.models:resnet18', frozen: ['conv1.*', 'bn1.*', 'layer1.*', 'layer2.*']}
batch_size: 256
inputs:
  x: {shape: [batch, 3, 224, 224]}
targets:
  labels: {shape: [batch], dtype: int64}
loss: cross_entropy
optimizer: {name: sgd, args: {momentum: 0.9, nesterov: true, weight_decay: 0.0001}}
training: {set_to_none: false}
gpu: {name: rtx-3060, cudnn_scratch_scale: 0}
