_BASE_: fits.yaml
batch_size: 64
gpu: {memory: 1GiB, overhead: 0MiB}
