_base_ = 'mmdet::rtmdet/rtmdet_s_8xb32-300e_coco.py'
custom_imports = dict(imports=['mmloss_ext'])

model = dict(
    bbox_head=dict(
        loss_cls=dict(_delete_=True, type='ClsMALLoss', use_sigmoid=True),
        loss_bbox=dict(type='BoxIoULoss', kind='giou'),
    ),
    train_cfg=dict(assigner=dict(type='FusedDynamicSoftLabelAssigner', ignore_iof_thr=0.5)),
)
