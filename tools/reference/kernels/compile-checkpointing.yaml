command: python train.py checkpointing
gpu: {name: a100-40gb, cudnn_scratch_scale: 0}
