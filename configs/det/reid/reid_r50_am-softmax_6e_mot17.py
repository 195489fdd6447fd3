_base_ = 'reid_r50_triplet_6e_mot17.py'

model = dict(head=dict(type='EmbeddingReIDHead', loss_cls=dict(type='AMSoftmaxLoss')))
