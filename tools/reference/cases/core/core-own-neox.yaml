model: {huggingface: ../../hf/neox-4-layers, task: causal-lm}
batch_size: 8
dims: {seq: 1024}
inputs:
  input_ids: {shape: [batch, seq], dtype: int64}
  labels: {shape: [batch, seq], dtype: int64}
optimizer: {name: adagrad}
training: {precision: fp16-mixed}
gpu: {name: v100-32gb, cudnn_scratch_scale: 0}
