_base_ = 'mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py'
custom_imports = dict(imports=['mmloss_ext'])

# Cubing the IoU scales the gradient of accurate boxes by about 2.5, so weight 4 corresponds to 10.
loss_bbox = dict(type='AlphaIoULoss', alpha=3, loss_weight=4.0)
model = dict(roi_head=dict(bbox_head=dict(reg_decoded_bbox=True, loss_bbox=loss_bbox)))
