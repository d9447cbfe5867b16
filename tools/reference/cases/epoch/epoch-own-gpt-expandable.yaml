model: {factory: '../../dense_models.py:SmallGPT', output: 1}
batch_size: 24
dims:
  seq: {column: source}
data: {file: ../../synthetic/sentences.csv, sampler: sequential}
inputs:
  ids: {shape: [batch, seq], dtype: int64}
  labels: {shape: [batch, seq], dtype: int64}
optimizer: {name: adamw}
training: {precision: bf16-mixed}
gpu: {name: a100-40gb, allocator: 'expandable_segments:True', cudnn_scratch_scale: 0}
