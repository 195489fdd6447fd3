# A Faster R-CNN that trains on one CPU core: three stages of ResNet-18 and a 32-channel FPN.
# Derived configs add the data, the schedule and the RoI sampler.
_base_ = ['mmdet::_base_/models/faster-rcnn_r50_fpn.py', './short_runtime.py']

model = dict(
    backbone=dict(
        depth=18, num_stages=3, strides=(1, 2, 2), dilations=(1, 1, 1), out_indices=(0, 1, 2)
    ),
    neck=dict(in_channels=[64, 128, 256], out_channels=32, start_level=1, num_outs=2),
    rpn_head=dict(
        in_channels=32, feat_channels=32, anchor_generator=dict(scales=[2, 4.5], strides=[8, 16])
    ),
    roi_head=dict(
        bbox_roi_extractor=dict(out_channels=32, featmap_strides=[8, 16]),
        bbox_head=dict(in_channels=32, fc_out_channels=128, num_classes=3),
    ),
    train_cfg=dict(rpn_proposal=dict(nms_pre=500, max_per_img=300)),
    test_cfg=dict(rpn=dict(nms_pre=300, max_per_img=150)),
)

optim_wrapper = dict(
    type='OptimWrapper',
    optimizer=dict(type='AdamW', lr=2e-3, weight_decay=0.01),
    clip_grad=dict(max_norm=10),
)
val_cfg = dict(type='ValLoop')
test_cfg = dict(type='TestLoop')
val_evaluator = dict(type='VOCMetric', iou_thrs=[0.5], eval_mode='11points')
test_evaluator = val_evaluator
