# The largest batch that github.com/csukuangfj/transducer-loss-benchmarking profiles. Its loop has no optimizer.
model: {factory: 'joiner.py:Joiner', output: 1}
batch_size: 30
dims: {frames: 451, tokens: 120}
inputs:
  encoded: {shape: [batch, frames, 512]}
  predicted: {shape: [batch, tokens + 1, 512]}
targets:
  labels: {shape: [batch, tokens], dtype: int32}
loss: rnnt
optimizer: {name: sgd}
training: {keep_output: until_next_forward}
gpu: v100-32gb
