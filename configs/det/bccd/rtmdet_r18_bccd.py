# A small one-stage detector, of stock components only, on the data and schedule of the baseline.
_base_ = './faster-rcnn_r18_random_bccd.py'

model = dict(
    _delete_=True,
    type='RTMDet',
    data_preprocessor=_base_.model.data_preprocessor,
    backbone=_base_.model.backbone,
    neck=dict(type='FPN', in_channels=[64, 128, 256], out_channels=32, start_level=1, num_outs=2),
    bbox_head=dict(
        type='RTMDetSepBNHead',
        num_classes=3,
        in_channels=32,
        feat_channels=32,
        stacked_convs=2,
        exp_on_reg=True,
        with_objectness=False,
        anchor_generator=dict(type='MlvlPointGenerator', offset=0, strides=[8, 16]),
        bbox_coder=dict(type='DistancePointBBoxCoder'),
        loss_cls=dict(type='QualityFocalLoss', use_sigmoid=True),
        loss_bbox=dict(type='GIoULoss', loss_weight=2.0),
    ),
    train_cfg=dict(
        assigner=dict(type='DynamicSoftLabelAssigner'), allowed_border=-1, pos_weight=-1
    ),
    test_cfg=dict(
        nms_pre=1000, score_thr=0.02, nms=dict(type='nms', iou_threshold=0.6), max_per_img=100
    ),
)
