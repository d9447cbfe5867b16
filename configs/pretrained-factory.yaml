# A factory that asks for pretrained weights, resumes from a checkpoint and compiles the model.
_BASE_: resnet50.yaml
model:
  factory: models/classifier.py:fine_tuned_resnet
  args: {classes: 37, resume: runs/last.pt}
  frozen: [conv1, bn1, layer1]
