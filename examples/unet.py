"""A UNet learns two overlapping masks of synthetic discs. It needs only torch and mmloss_ext."""

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, max_pool2d

import mmloss_ext
from mmloss_ext.nn import BoundaryDistanceLoss, PixelCrossEntropyLoss, SoftDiceLoss

STEPS, SIZE = 150, 32


def make_batch(count: int) -> tuple[Tensor, Tensor]:
    """Noisy images, and their masks `(N, 2, H, W)`: a disc, and its rim."""
    x = 8 + 16 * torch.rand(count, 1, 1, 1)
    y = 8 + 16 * torch.rand(count, 1, 1, 1)
    radius = 5 + 5 * torch.rand(count, 1, 1, 1)
    coordinates = torch.arange(SIZE)
    depth = radius - torch.hypot(coordinates - x, coordinates[:, None] - y)
    masks = torch.cat([depth > 0, (depth > 0) & (depth < 2)], 1)
    return masks[:, :1] + 0.3 * torch.randn(count, 1, SIZE, SIZE), masks


def make_conv_block(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.BatchNorm2d(out_channels), nn.ReLU()
    )


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = make_conv_block(1, 8)
        self.bottom = make_conv_block(8, 16)
        self.up = make_conv_block(24, 8)
        self.fine = nn.Conv2d(8, 2, 1)
        self.coarse = nn.Conv2d(16, 2, 1)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        skip = self.down(images)
        low = self.bottom(max_pool2d(skip, 2))
        high = self.up(torch.cat([skip, interpolate(low, scale_factor=2)], 1))
        return self.fine(high), self.coarse(low)


def main() -> None:
    torch.manual_seed(0)
    model = UNet()
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    bce = PixelCrossEntropyLoss(use_sigmoid=True, pos_weight=[1, 2])
    dice = SoftDiceLoss(use_sigmoid=True)
    boundary = BoundaryDistanceLoss(use_sigmoid=True, loss_weight=mmloss_ext.Schedule(0, 0.5))
    for step in range(STEPS):
        mmloss_ext.set_step(step, STEPS)
        images, masks = make_batch(8)
        logits, coarse_logits = model(images)
        loss = bce(logits, masks) + dice(logits, masks) + boundary(logits, masks)
        loss = loss + 0.5 * bce(coarse_logits, masks)  # deep supervision: the loss resizes them
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    images, masks = make_batch(64)
    predicted = model.eval()(images)[0] > 0
    iou = (predicted & masks).sum((0, 2, 3)) / (predicted | masks).sum((0, 2, 3))
    print(f'IoU on new images: disc {iou[0]:.2f}, rim {iou[1]:.2f}')


if __name__ == '__main__':
    main()
