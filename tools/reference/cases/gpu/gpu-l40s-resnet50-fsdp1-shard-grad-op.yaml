model: {factory: 'torchvision.models:resnet50'}
batch_size: 32
inputs:
  x:
    shape: [batch, 3, 224, 224]
targets:
  labels:
    shape: [batch]
    dtype: int64
loss: cross_entropy
optimizer: {name: adam}
training: {keep_output: until_loss, zero_grad: before_forward}
distributed:
  strategy: fsdp1
  world_size: 2
  sharding: shard_grad_op
  wrap_min_parameters: 1000000
gpu: {name: l40s}
