model: {huggingface: ../../hf/roberta-4-layers, task: masked-lm}
batch_size: 16
dims: {seq: 256}
inputs:
  input_ids: {shape: [batch, seq], dtype: int64}
  attention_mask: {mask_of: seq}
  labels: {shape: [batch, seq], dtype: int64}
optimizer: {name: adamw}
training: {precision: fp16-mixed, keep_output: until_loss}
evaluation: {batch_size: 32, steps: 4, keep_outputs: true}
gpu: {name: a10g, cudnn_scratch_scale: 0}
