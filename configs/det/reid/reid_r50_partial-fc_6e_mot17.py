_base_ = 'reid_r50_am-softmax_6e_mot17.py'

model = dict(head=dict(loss_cls=dict(sample_rate=0.1)))
custom_hooks = [dict(type='ShardCentresHook')]
