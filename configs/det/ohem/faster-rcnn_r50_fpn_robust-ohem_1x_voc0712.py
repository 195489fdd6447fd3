_base_ = './faster-rcnn_r50_fpn_ohem_1x_voc0712.py'

model = dict(train_cfg=dict(rcnn=dict(sampler=dict(noisy_labels=True))))
