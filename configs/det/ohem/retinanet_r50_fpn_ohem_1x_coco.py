_base_ = 'mmdet::retinanet/retinanet_r50_fpn_1x_coco.py'
custom_imports = dict(imports=['mmloss_ext'])

loss_cls = dict(_delete_=True, type='ClsOhemLoss', use_sigmoid=True, neg_pos_ratio=3)
model = dict(bbox_head=dict(loss_cls=loss_cls))
optim_wrapper = dict(clip_grad=dict(max_norm=35))
