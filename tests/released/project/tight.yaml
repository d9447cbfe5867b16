_BASE_: fits.yaml
gpu: {margin: 0.99}
