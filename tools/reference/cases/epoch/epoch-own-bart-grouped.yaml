model: {huggingface: ../../hf/bart-3-layers, task: seq2seq-lm}
batch_size: 24
dims:
  seq: {column: source, add: 2}
  target: {column: target, truncate_to: 256}
data: {file: ../../synthetic/sentences.csv, sampler: group_by_length, exact_order: true}
inputs:
  input_ids: {shape: [batch, seq], dtype: int64}
  attention_mask: {mask_of: seq}
  labels: {shape: [batch, target], dtype: int64}
optimizer: {name: adamw}
training: {precision: bf16-mixed, keep_output: until_loss}
gpu: {name: a100-40gb, allocator: 'max_split_size_mb:128', cudnn_scratch_scale: 0}
