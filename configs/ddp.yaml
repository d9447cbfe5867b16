# ResNet-50 on eight cards, with gradients that are views of DDP's buckets.
_BASE_: resnet50.yaml
distributed: {strategy: ddp, world_size: 8, gradient_as_bucket_view: true}
