model: {huggingface: ../../hf/bart-3-layers, task: seq2seq-lm}
batch_size: 24
dims: {seq: 512, target: 128}
inputs:
  input_ids: {shape: [batch, seq], dtype: int64}
  attention_mask: {mask_of: seq}
  labels: {shape: [batch, target], dtype: int64}
optimizer: {name: adafactor}
training: {precision: bf16-mixed}
gpu: {name: rtx-a6000, cudnn_scratch_scale: 0}
