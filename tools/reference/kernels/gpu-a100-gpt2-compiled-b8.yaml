model: {factory: gpt.py:Gpt, args: {words: 50257}}
batch_size: 8
inputs:
  tokens: {shape: [batch, 1024], dtype: int64}
targets:
  labels: {shape: [batch, 1024], dtype: int64}
loss: gpt.py:loss
optimizer: {name: adamw, args: {fused: true}}
training: {precision: bf16, compile: true, keep_output: until_loss, zero_grad: before_forward}
gpu: a100-40gb
