path: boxes
train: images
val: images
names: [thing]
