_BASE_: fits.yaml
data: {sampler: dynamic, budget: 4000, buckets: 3}
