_base_ = './faster-rcnn_r18_random_bccd.py'

# Hard foreground RoIs would fill the whole quota in these crowded images, so half is background.
sampler = dict(_delete_=True, type='HardRoISampler', num=64, pos_fraction=0.5)
model = dict(train_cfg=dict(rcnn=dict(sampler=sampler)))
