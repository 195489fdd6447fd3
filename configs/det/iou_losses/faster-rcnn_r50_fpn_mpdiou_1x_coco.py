_base_ = 'mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py'
custom_imports = dict(imports=['mmloss_ext'])

loss_bbox = dict(type='BoxIoULoss', kind='mpdiou', image_size=(1333, 800), loss_weight=10.0)
model = dict(roi_head=dict(bbox_head=dict(reg_decoded_bbox=True, loss_bbox=loss_bbox)))
