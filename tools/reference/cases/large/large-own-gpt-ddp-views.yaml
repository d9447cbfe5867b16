model: {factory: '../../dense_models.py:SmallGPT', output: 1}
batch_size: 8
dims: {seq: 512}
inputs:
  ids: {shape: [batch, seq], dtype: int64}
  labels: {shape: [batch, seq], dtype: int64}
optimizer: {name: adamw}
training: {precision: bf16-mixed}
distributed: {strategy: ddp, world_size: 4, gradient_as_bucket_view: true, bucket_cap_mb: 50}
gpu: {name: a100-40gb, cudnn_scratch_scale: 0}
