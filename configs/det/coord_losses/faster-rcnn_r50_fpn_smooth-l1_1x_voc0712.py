_base_ = 'mmdet::pascal_voc/faster-rcnn_r50_fpn_1x_voc0712.py'
custom_imports = dict(imports=['mmloss_ext'])

loss_bbox = dict(type='BoxCoordLoss', kind='smooth_l1', loss_weight=1.0)
model = dict(roi_head=dict(bbox_head=dict(loss_bbox=loss_bbox)))
