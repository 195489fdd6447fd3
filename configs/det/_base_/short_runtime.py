# Logging, checkpoints and a seed for a run of a few hundred iterations on the CPU.
_base_ = 'mmdet::_base_/default_runtime.py'
custom_imports = dict(imports=['mmloss_ext'])

default_hooks = dict(
    logger=dict(interval=25, log_metric_by_epoch=False),
    checkpoint=dict(by_epoch=False, interval=100, max_keep_ckpts=1),
)
log_processor = dict(by_epoch=False, window_size=25)
env_cfg = dict(dist_cfg=dict(backend='gloo'))
randomness = dict(seed=0)
