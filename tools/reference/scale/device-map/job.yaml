command: python train.py
gpu: {name: a100-40gb, count: 2, cudnn_scratch_scale: 0}
