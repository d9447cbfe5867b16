command: python train.py graph-break
gpu: {name: a100-40gb, cudnn_scratch_scale: 0}
