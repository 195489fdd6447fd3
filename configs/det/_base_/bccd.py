# The BCCD blood cells. Derived configs add the split and the pipeline.
data_root = 'data/bccd'
bccd = dict(
    type='XMLDataset',
    data_root=data_root,
    data_prefix=dict(sub_data_root='VOC2007/'),
    metainfo=dict(classes=('RBC', 'WBC', 'Platelets')),
)
