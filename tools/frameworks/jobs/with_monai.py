"""A MONAI U-Net on random crops, with a sliding window in its evaluation."""

import torch
from monai import data, inferers, losses, networks, transforms

KEYS = ("image", "label")
volumes = [{key: torch.ones(1, 96, 96, 96) for key in KEYS} for _ in range(16)]
crop = transforms.Compose([transforms.RandSpatialCropd(KEYS, 64), transforms.RandFlipd(KEYS)])
model = networks.nets.UNet(3, 1, 2, (16, 32, 64), (2, 2), num_res_units=2).cuda()
dice, optimizer = losses.DiceLoss(to_onehot_y=True, softmax=True), torch.optim.Adam(model.parameters())
for _ in range(3):
    for batch in data.DataLoader(data.Dataset(volumes, crop), batch_size=2, shuffle=True):
        optimizer.zero_grad()
        dice(model(batch["image"].cuda()), batch["label"].cuda()).backward()
        optimizer.step()
    with torch.no_grad():
        scores = inferers.sliding_window_inference(volumes[0]["image"][None].cuda(), 64, 4, model)
        print(scores.argmax(1).cpu().numpy().shape)
