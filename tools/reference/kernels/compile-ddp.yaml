command: torchrun --nproc_per_node 4 train.py ddp
gpu: {name: a100-40gb, cudnn_scratch_scale: 0}
