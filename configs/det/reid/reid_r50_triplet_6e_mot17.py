_base_ = 'mmdet::reid/reid_r50_8xb32-6e_mot17train80_test-mot17val20.py'
custom_imports = dict(imports=['mmloss_ext'])

model = dict(head=dict(loss_triplet=dict(type='BatchHardTripletLoss')))
