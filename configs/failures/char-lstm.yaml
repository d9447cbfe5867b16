# Two LSTM layers of 512 over 1,200 characters. Unrolled in TensorFlow this overflowed 8 GB; in PyTorch it fits.
model: {factory: char_lstm.py:CharLSTM}
batch_size: 10
dims: {length: 1200}
inputs:
  text: {shape: [batch, length], dtype: int64}
targets:
  labels: {shape: [batch, length], dtype: int64}
loss: cross_entropy
optimizer: {name: adam, args: {lr: 2e-3}}
training: {clip_grad_norm: 5}
gpu: gtx-1080
