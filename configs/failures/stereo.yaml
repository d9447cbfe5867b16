# A stereo cost-volume network, for which nvidia-smi shows far more than the job needs.
model: {factory: stereo.py:StereoDetector}
batch_size: 1
inputs:
  left: {shape: [batch, 3, 320, 1248]}
  right: {shape: [batch, 3, 320, 1248]}
optimizer: {name: adamw, args: {lr: 1e-3, weight_decay: 1e-4}}
training: {clip_grad_norm: 10, cudnn_benchmark: true}
gpu: rtx-3090
