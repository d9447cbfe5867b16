command: python train.py
gpu: {name: t4, cudnn_scratch_scale: 0, memory: 1GiB, overhead: 0}
