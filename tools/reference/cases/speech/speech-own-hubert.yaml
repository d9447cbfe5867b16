model: {huggingface: ../../hf/hubert-4-layers, task: ctc}
batch_size: 8
dims: {samples: 240000, tokens: 150}
inputs:
  input_values: {shape: [batch, samples]}
  labels: {shape: [batch, tokens], dtype: int64}
optimizer: {name: adamw}
training: {precision: bf16-mixed}
gpu: {name: a10, cudnn_scratch_scale: 0}
