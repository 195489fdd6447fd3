_base_ = './patches_r18_random_bccd.py'

loss_cls = dict(type='ClsCrossEntropyLoss', class_weight=[1, 1, 1, 0.1])  # background last
model = dict(background_fraction=1, loss_cls=loss_cls)
