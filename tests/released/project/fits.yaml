model: {factory: 'net.py:Net'}
batch_size: 8
dims:
  length: {min: 50, median: 200, max: 1000}
data: {count: 256}
inputs:
  x: {shape: [batch, length, 256]}
targets:
  labels: {shape: [batch, length, 256]}
loss: mse
gpu: {name: a100-40gb}
