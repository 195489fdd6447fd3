_base_ = 'mmdet::yolox/yolox_s_8xb8-300e_coco.py'
custom_imports = dict(imports=['mmloss_ext'])

nwd = dict(kind='nwd', constant=12.8)  # the mean side of the objects, in pixels
model = dict(
    bbox_head=dict(loss_bbox=dict(_delete_=True, type='BoxIoULoss', loss_weight=5.0, **nwd)),
    train_cfg=dict(
        assigner=dict(type='FusedSimOTAAssigner', iou_calculator=dict(type='BoxOverlaps', **nwd))
    ),
)
