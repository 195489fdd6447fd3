# Overlapping classes: a cyclist is both a person and a vehicle, and the road is part of the ground.
_base_ = './fpn_r18_ce_camvid.py'

masks = dict(ground=[3, 4], road=[3], person=[9, 10], vehicle=[8, 10])  # CamVid's labels in each
to_channels = dict(type='LabelsToChannels', channels=list(masks.values()))

model = dict(
    decode_head=dict(
        num_classes=len(masks),
        loss_decode=[
            dict(type='PixelCrossEntropyLoss', use_sigmoid=True, pos_weight=[1, 1, 3, 3]),
            dict(type='SoftDiceLoss', use_sigmoid=True),
        ],
    )
)
train_dataloader = dict(
    dataset=dict(pipeline=[*_base_.train_dataloader.dataset.pipeline, to_channels])
)
val_dataloader = dict(dataset=dict(pipeline=[*_base_.val_dataloader.dataset.pipeline, to_channels]))
test_dataloader = val_dataloader
val_evaluator = dict(type='MultiLabelIoUMetric', names=list(masks))
test_evaluator = val_evaluator
