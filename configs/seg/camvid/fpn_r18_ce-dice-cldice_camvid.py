_base_ = './fpn_r18_ce_camvid.py'

halves = [dict(type=name, loss_weight=0.5) for name in ('SoftDiceLoss', 'CentrelineDiceLoss')]
model = dict(decode_head=dict(loss_decode=[dict(type='PixelCrossEntropyLoss'), *halves]))
