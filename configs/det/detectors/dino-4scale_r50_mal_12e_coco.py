_base_ = 'mmdet::dino/dino-4scale_r50_8xb2-12e_coco.py'
custom_imports = dict(imports=['mmloss_ext'])

costs = [
    dict(type='FocalLossCost', weight=2.0),
    dict(type='BBoxL1Cost', weight=5.0, box_format='xywh'),
    dict(type='BoxIoUCost', kind='diou', weight=2.0),
]
model = dict(
    bbox_head=dict(
        loss_cls=dict(_delete_=True, type='ClsMALLoss', use_sigmoid=True),
        loss_iou=dict(type='BoxIoULoss', kind='diou'),
    ),
    train_cfg=dict(assigner=dict(match_costs=costs)),
)
