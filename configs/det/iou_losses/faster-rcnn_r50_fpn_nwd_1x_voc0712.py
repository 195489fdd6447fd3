_base_ = 'mmdet::pascal_voc/faster-rcnn_r50_fpn_1x_voc0712.py'
custom_imports = dict(imports=['mmloss_ext'])

# `constant` is an approximate object size in pixels after resizing. The default suits tiny objects.
loss_bbox = dict(type='BoxIoULoss', kind='nwd', constant=192, loss_weight=10.0)
model = dict(roi_head=dict(bbox_head=dict(reg_decoded_bbox=True, loss_bbox=loss_bbox)))
