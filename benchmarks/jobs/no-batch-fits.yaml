# The weights and the optimizer's state alone pass the card, and LayerDrop is a branch on a random draw.
model: {huggingface: wav2vec2-large, task: ctc}
batch_size: 8
inputs:
  input_values: {shape: [batch, 160000]}
  labels: {shape: [batch, 100], dtype: int64}
gpu: {name: gtx-1080, memory: 4GiB}
