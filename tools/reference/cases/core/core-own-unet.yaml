model: {factory: '../../dense_models.py:UNet'}
batch_size: 16
dims: {side: 256}
inputs:
  x: {shape: [batch, 3, side, side]}
targets:
  labels: {shape: [batch, 3, side, side]}
loss: mse
optimizer: {name: adam, args: {amsgrad: true}}
training: {zero_grad: before_backward, keep_output: until_step_end}
gpu: {name: rtx-4090, cudnn_scratch_scale: 0}
