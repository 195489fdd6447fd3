_base_ = 'mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py'
custom_imports = dict(imports=['mmloss_ext'])

# This head divides its deltas by 0.1, so `mu` is ten times RetinaNet's.
loss_bbox = dict(type='BoxCoordLoss', kind='ghm', mu=0.2, momentum=0.7, loss_weight=1.0)
model = dict(roi_head=dict(bbox_head=dict(loss_bbox=loss_bbox)))
