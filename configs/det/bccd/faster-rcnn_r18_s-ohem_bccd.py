_base_ = './faster-rcnn_r18_random_bccd.py'

sampler = dict(_delete_=True, type='StratifiedHardRoISampler', num=64)
model = dict(train_cfg=dict(rcnn=dict(sampler=sampler)))
