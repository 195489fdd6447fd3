_base_ = './fpn_r18_ce_camvid.py'

model = dict(decode_head=dict(loss_decode=dict(_delete_=True, type='OhemCELoss')))
