# One mask, the road, from one channel. Masks that hold only 0 and 1 need no LabelsToChannels.
_base_ = './fpn_r18_ce_camvid.py'

road = dict(type='LabelsToChannels', channels=[[3]])

model = dict(
    decode_head=dict(
        num_classes=1,
        threshold=0.5,
        loss_decode=[dict(type='PixelCrossEntropyLoss'), dict(type='SoftDiceLoss')],
    )
)
train_dataloader = dict(dataset=dict(pipeline=[*_base_.train_dataloader.dataset.pipeline, road]))
val_dataloader = dict(dataset=dict(pipeline=[*_base_.val_dataloader.dataset.pipeline, road]))
test_dataloader = val_dataloader
val_evaluator = dict(type='MultiLabelIoUMetric', names=['road'])
test_evaluator = val_evaluator
