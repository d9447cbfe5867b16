_BASE_: fits.yaml
model: {args: {asks: true}}
