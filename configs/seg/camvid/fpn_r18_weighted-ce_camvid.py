_base_ = './fpn_r18_ce_camvid.py'

# From `mmloss class-weights`.
class_weight = [0.2688, 0.206, 1.61, 0.16, 0.7428, 0.4191, 1.513, 1.535, 0.6153, 1.823, 2.106]
model = dict(decode_head=dict(loss_decode=dict(class_weight=class_weight)))
