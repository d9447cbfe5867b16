_BASE_: fits.yaml
batchsize: 8
