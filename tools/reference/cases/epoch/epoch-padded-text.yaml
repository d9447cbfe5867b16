model: {huggingface: openai-community/gpt2, task: causal-lm}
batch_size: 16
dims:
  seq: {column: duration, scale: 30, truncate_to: 900}
data: {file: ../../lengths/librispeech-dev-clean.csv, sampler: sequential}
inputs:
  input_ids: {shape: [batch, seq], dtype: int64}
  attention_mask: {mask_of: seq}
  labels: {shape: [batch, seq], dtype: int64}
optimizer: {name: adamw}
training: {precision: bf16-mixed}
gpu: {name: a100-80gb, cudnn_scratch_scale: 0}
