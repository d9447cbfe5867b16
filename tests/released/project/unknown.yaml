_BASE_: fits.yaml
model: {args: {fails: true}}
