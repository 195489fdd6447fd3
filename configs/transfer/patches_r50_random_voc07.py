# Oquab et al. 2014 on VOC2007, with an ImageNet ResNet-50 as the frozen network.
_base_ = ['mmdet::_base_/datasets/voc0712.py', 'mmdet::_base_/default_runtime.py']
custom_imports = dict(imports=['mmloss_ext'])

model = dict(
    type='PatchClassifier',
    backbone=dict(
        type='ResNet',
        depth=50,
        out_indices=(3,),
        init_cfg=dict(type='Pretrained', checkpoint='torchvision://resnet50'),
    ),
    in_channels=2048,
    num_classes=20,
)

# Windows follow the image's size, so it needs no Resize. In a test pipeline, one would go
# before LoadAnnotations.
load = [dict(type='LoadImageFromFile'), dict(type='LoadAnnotations')]
pack = dict(type='PackDetInputs')
train_dataloader = dict(
    batch_size=8,
    batch_sampler=None,
    dataset=dict(
        _delete_=True,
        type='VOCDataset',
        data_root=_base_.data_root,
        ann_file='VOC2007/ImageSets/Main/trainval.txt',
        data_prefix=dict(sub_data_root='VOC2007/'),
        pipeline=[*load, dict(type='RandomFlip', prob=0.5), pack],
    ),
)
val_dataloader = dict(dataset=dict(pipeline=[*load, pack]))
test_dataloader = val_dataloader
val_evaluator = dict(_delete_=True, type='PatchAPMetric', eval_mode='11points')
test_evaluator = val_evaluator

train_cfg = dict(type='EpochBasedTrainLoop', max_epochs=6, val_interval=6)
val_cfg = dict(type='ValLoop')
test_cfg = dict(type='TestLoop')
optim_wrapper = dict(
    type='OptimWrapper', optimizer=dict(type='SGD', lr=0.01, momentum=0.9, weight_decay=1e-4)
)
param_scheduler = [dict(type='MultiStepLR', milestones=[3, 5], gamma=0.1)]
