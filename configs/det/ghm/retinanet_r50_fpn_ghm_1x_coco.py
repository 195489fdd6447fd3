_base_ = 'mmdet::retinanet/retinanet_r50_fpn_1x_coco.py'
custom_imports = dict(imports=['mmloss_ext'])

loss_cls = dict(_delete_=True, type='ClsGHMLoss', use_sigmoid=True, bins=30, momentum=0.75)
loss_bbox = dict(type='BoxCoordLoss', kind='ghm', momentum=0.7, loss_weight=10.0)
model = dict(bbox_head=dict(loss_cls=loss_cls, loss_bbox=loss_bbox))
optim_wrapper = dict(clip_grad=dict(max_norm=35))
