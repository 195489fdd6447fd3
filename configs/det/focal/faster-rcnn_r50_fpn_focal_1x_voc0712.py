_base_ = 'mmdet::pascal_voc/faster-rcnn_r50_fpn_1x_voc0712.py'
custom_imports = dict(imports=['mmloss_ext'])

loss_cls = dict(type='ClsFocalLoss', use_sigmoid=True, loss_weight=4.0)
model = dict(roi_head=dict(bbox_head=dict(loss_cls=loss_cls)))
