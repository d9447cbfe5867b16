# The ASG loss over 1,426 classes. The report does not describe its model, so one linear layer stands in.
model:
  factory: torch.nn:Linear
  args: {in_features: 256, out_features: 1426}
batch_size: 32
dims: {frames: 386, tokens: 22}
inputs:
  input: {shape: [batch, frames, 256]}
targets:
  labels: {shape: [batch, tokens], dtype: int64}
loss: asg
optimizer: adam
gpu: gtx-1080-ti
