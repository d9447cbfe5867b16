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
training: {keep_output: until_loss, zero_grad: before_forward, gradient_checkpointing: [Bottleneck]}
distributed:
  strategy: fsdp1
  world_size: 2
  sharding: full_shard
  wrap_min_parameters: 1000000
  param_dtype: float16
  reduce_dtype: float32
gpu: {name: l40s}
