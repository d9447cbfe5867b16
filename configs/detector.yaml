# Faster R-CNN. A function makes its nested inputs, and the dict of losses that it returns is summed.
model: {factory: torchvision.models.detection:fasterrcnn_resnet50_fpn}
batch_size: 2
dims: {height: 800, width: 1333, objects: 50}
inputs: models/detection.py:inputs
optimizer: {name: sgd, args: {lr: 0.02, momentum: 0.9}}
gpu: rtx-3090
