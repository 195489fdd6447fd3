_base_ = './faster-rcnn_r18_random_bccd.py'

loss_bbox = dict(_delete_=True, type='BoxIoULoss', kind='ciou', loss_weight=12.0)
model = dict(roi_head=dict(bbox_head=dict(reg_decoded_bbox=True, loss_bbox=loss_bbox)))
