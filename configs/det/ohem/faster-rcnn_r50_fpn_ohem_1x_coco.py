_base_ = 'mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py'
custom_imports = dict(imports=['mmloss_ext'])

sampler = dict(_delete_=True, type='HardRoISampler', num=128)
model = dict(train_cfg=dict(rcnn=dict(sampler=sampler)))
