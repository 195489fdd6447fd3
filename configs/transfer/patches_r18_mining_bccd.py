_base_ = './patches_r18_random_bccd.py'

# These crowded images have one background patch for each positive, so a 3:1 ratio keeps them all.
model = dict(background_fraction=1, loss_cls=dict(type='ClsOhemLoss', neg_pos_ratio=0.1))
