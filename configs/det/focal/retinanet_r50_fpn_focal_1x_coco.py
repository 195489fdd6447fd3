_base_ = 'mmdet::retinanet/retinanet_r50_fpn_1x_coco.py'
custom_imports = dict(imports=['mmloss_ext'])

model = dict(bbox_head=dict(loss_cls=dict(type='ClsFocalLoss', use_sigmoid=True)))
