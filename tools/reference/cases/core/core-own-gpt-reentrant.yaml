model: {factory: '../../dense_models.py:SmallGPT', output: 1}
batch_size: 8
dims: {seq: 1024}
inputs:
  ids: {shape: [batch, seq], dtype: int64}
  labels: {shape: [batch, seq], dtype: int64}
optimizer: {name: adam, args: {foreach: false}}
training: {gradient_checkpointing: [Block], reentrant_checkpointing: true}
gpu: {name: l4, cudnn_scratch_scale: 0}
