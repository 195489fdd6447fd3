_base_ = './faster-rcnn_r18_ohem_bccd.py'

model = dict(train_cfg=dict(rcnn=dict(sampler=dict(noisy_labels=True))))
