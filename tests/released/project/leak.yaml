_BASE_: fits.yaml
model: {args: {leaks: true}}
data: {epochs: 10}
gpu: {memory: 1GiB, overhead: 0MiB}
