_base_ = 'mmdet::pascal_voc/faster-rcnn_r50_fpn_1x_voc0712.py'
custom_imports = dict(imports=['mmloss_ext'])

sampler = dict(_delete_=True, type='StratifiedHardRoISampler', num=128)
model = dict(train_cfg=dict(rcnn=dict(sampler=sampler)))
