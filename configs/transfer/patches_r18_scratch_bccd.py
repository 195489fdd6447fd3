# The baseline without pretraining: the whole network trains on these patches only.
_base_ = './patches_r18_random_bccd.py'

model = dict(
    freeze_backbone=False,
    backbone=dict(init_cfg=None, norm_eval=False, zero_init_residual=False),
)
