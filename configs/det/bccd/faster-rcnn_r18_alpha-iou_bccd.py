_base_ = './faster-rcnn_r18_random_bccd.py'

# Cubing the IoU scales the gradient of accurate boxes by about 2.5, so weight 4 corresponds to 10.
loss_bbox = dict(_delete_=True, type='AlphaIoULoss', alpha=3, loss_weight=4.0)
model = dict(roi_head=dict(bbox_head=dict(reg_decoded_bbox=True, loss_bbox=loss_bbox)))
