command: python trainer.py
gpu: {name: a100-40gb, cudnn_scratch_scale: 0}
