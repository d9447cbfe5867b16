model: {factory: '../../dense_models.py:UNet'}
batch_size: 64
dims: {side: 256}
inputs:
  x: {shape: [batch, 3, side, side]}
targets:
  labels: {shape: [batch, 3, side, side]}
loss: mse
optimizer: {name: adam}
training: {ema: true}
gpu: {name: rtx-3070, overhead: 307MiB, cudnn_scratch_scale: 0}
