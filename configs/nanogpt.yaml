# GPT-2 small in the style of nanoGPT. Forward returns (logits, loss), and a function makes the optimizer.
model: {factory: models/gpt.py:GPT, output: 1}
batch_size: 12
dims: {length: 1024}
inputs:
  tokens: {shape: [batch, length], dtype: int64}
  targets: {shape: [batch, length], dtype: int64}
optimizer: {factory: models/gpt.py:optimizer, args: {weight_decay: 0.1}}
training: {precision: bf16-mixed, gradient_accumulation: 5, clip_grad_norm: 1}
gpu: a100-40gb
