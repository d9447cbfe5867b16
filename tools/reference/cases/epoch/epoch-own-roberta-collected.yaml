model: {huggingface: ../../hf/roberta-4-layers, task: masked-lm}
batch_size: 28
dims:
  seq: {column: source, truncate_to: 512}
data: {file: ../../synthetic/sentences.csv, sampler: sorted}
inputs:
  input_ids: {shape: [batch, seq], dtype: int64}
  attention_mask: {mask_of: seq}
  labels: {shape: [batch, seq], dtype: int64}
optimizer: {name: adamw}
training: {precision: fp16-mixed, gradient_accumulation: 2}
evaluation: {batch_size: 16, dims: {seq: 512}}
gpu: {name: rtx-4090, memory_fraction: 0.9, allocator: 'garbage_collection_threshold:0.6', cudnn_scratch_scale: 0}
