model: {huggingface: ../../hf/roberta-4-layers, task: sequence-classification, attention: eager}
batch_size: 64
dims: {seq: 384}
inputs:
  input_ids: {shape: [batch, seq], dtype: int64}
  attention_mask: {mask_of: seq}
  labels: {shape: [batch], dtype: int64}
optimizer: {name: nadam}
evaluation: {batch_size: 96, no_grad: false}
gpu: {name: rtx-3090, cudnn_scratch_scale: 0}
