"""A tiny config for each dataset wrapper, sampler and data preprocessor of both frameworks."""

from tests.monitor.tiny_configs import (
    ASSIGNER,
    BACKBONE,
    CLASSES,
    DET_DATASET,
    DET_PREPROCESSOR,
    DETECTOR,
    LOAD_IMAGE,
    LOAD_LABELS,
    NORMALIZATION,
    PACK_BOXES,
    PACK_MAPS,
    RESIZE,
    ROI_EXTRACTOR,
    SAMPLER,
    SEG_DATASET,
    SEGMENTOR,
    make_det_config,
    make_seg_config,
)


def wrap_in_mosaic(dataset, *pipeline):
    return dict(type='MultiImageMixDataset', dataset=dataset, pipeline=list(pipeline))


def concatenate(*datasets):
    return dict(type='ConcatDataset', datasets=list(datasets))


def repeat(dataset):
    return dict(type='RepeatDataset', times=2, dataset=dataset)


def make_multiband_config(band_count, suffix, loader, **preprocessor):
    dataset = SEG_DATASET | dict(img_suffix=suffix, pipeline=[loader, LOAD_LABELS, PACK_MAPS])
    model = SEGMENTOR | dict(
        backbone=BACKBONE | dict(in_channels=band_count),
        data_preprocessor=dict(type='SegDataPreProcessor', size_divisor=8, **preprocessor),
    )
    return make_seg_config(dataset, dataset, model)


def make_preprocessor_config(dataset=DET_DATASET, **preprocessor):
    model = DETECTOR | dict(data_preprocessor=DET_PREPROCESSOR | preprocessor)
    return make_det_config(dataset, model=model)


def make_semi_supervised_config(model_type, sampler_type, predict_on):
    branches = dict(type='MultiBranch', branch_field=['sup', 'unsup_teacher', 'unsup_student'])
    meta_keys = 'img_path', 'ori_shape', 'img_shape', 'scale_factor', 'homography_matrix'
    view = [RESIZE, PACK_BOXES | dict(meta_keys=meta_keys)]
    labeled = [LOAD_IMAGE, LOAD_LABELS, RESIZE, branches | dict(sup=PACK_BOXES)]
    unlabeled = [
        LOAD_IMAGE,
        dict(type='LoadEmptyAnnotations'),
        branches | dict(unsup_teacher=view, unsup_student=view),
    ]
    thresholds = dict(pseudo_label_initial_score_thr=0, rpn_pseudo_thr=0.1, cls_pseudo_thr=0.1)
    model = dict(
        type=model_type,
        detector=DETECTOR | dict(data_preprocessor=None),
        data_preprocessor=dict(
            type='MultiBranchDataPreprocessor', data_preprocessor=DET_PREPROCESSOR
        ),
        semi_train_cfg=thresholds | dict(reg_pseudo_thr=0.02, jitter_times=2, jitter_scale=0.06),
        semi_test_cfg=dict(predict_on=predict_on),
    )
    config = make_det_config(
        concatenate(
            DET_DATASET | dict(pipeline=labeled),
            DET_DATASET | dict(ann_file='unlabeled.json', pipeline=unlabeled),
        ),
        DET_DATASET | dict(pipeline=[LOAD_IMAGE, RESIZE, PACK_BOXES]),
        model,
        sampler=dict(type=sampler_type, batch_size=2, source_ratio=[1, 1]),
    )
    return config | dict(
        val_cfg=dict(type='TeacherStudentValLoop'), custom_hooks=[dict(type='MeanTeacherHook')]
    )


def make_tracker_config():
    frame_pipeline = [LOAD_IMAGE, dict(type='LoadTrackAnnotations'), RESIZE]
    pipeline = [
        dict(type='UniformRefFrameSample', num_ref_imgs=1, frame_range=2),
        dict(type='TransformBroadcaster', transforms=frame_pipeline),
        dict(type='PackTrackInputs'),
    ]
    dataset = DET_DATASET | dict(type='BaseVideoDataset', data_prefix=dict(img_path=''))
    dataset |= dict(pipeline=pipeline)
    embed_head = dict(type='QuasiDenseEmbedHead', in_channels=4, roi_feat_size=3, num_fcs=1)
    embed_head |= dict(loss_track_aux=dict(type='MarginL2Loss'))
    model = dict(
        type='QDTrack',
        data_preprocessor=DET_PREPROCESSOR | dict(type='TrackDataPreprocessor'),
        detector=DETECTOR,
        track_head=dict(
            type='QuasiDenseTrackHead',
            roi_extractor=ROI_EXTRACTOR,
            embed_head=embed_head | dict(fc_out_channels=8, embed_channels=8),
            train_cfg=dict(assigner=ASSIGNER, sampler=SAMPLER),
        ),
    )
    return make_det_config(
        dataset,
        dataset,
        model,
        sampler=dict(type='TrackImgSampler'),
        batch_sampler=dict(type='TrackAspectRatioBatchSampler'),
    )


def make_reid_config():
    pipeline = [dict(type='TransformBroadcaster', transforms=[LOAD_IMAGE, RESIZE])]
    dataset = dict(
        type='ReIDDataset',
        data_root='data',
        serialize_data=False,
        ann_file='identities.txt',
        data_prefix=dict(img_path='images'),
        triplet_sampler=dict(num_ids=2, ins_per_id=2),
        pipeline=[*pipeline, dict(type='PackReIDInputs')],
    )
    head = dict(type='LinearReIDHead', num_fcs=0, in_channels=4, fc_channels=4, out_channels=4)
    model = dict(
        type='BaseReID',
        data_preprocessor=dict(type='ReIDDataPreprocessor', to_rgb=True, **NORMALIZATION),
        backbone=BACKBONE | dict(type='mmdet.ResNet'),
        neck=dict(type='mmdet.GlobalAveragePooling'),
        head=head | dict(type='mmdet.LinearReIDHead', loss_triplet=dict(type='TripletLoss')),
    )
    return make_det_config(dataset, dataset, model, batch_size=1)


_UNPACKED_SEG = SEG_DATASET | dict(pipeline=[LOAD_IMAGE, LOAD_LABELS])
_UNPACKED_DET = DET_DATASET | dict(pipeline=[LOAD_IMAGE, LOAD_LABELS])
_OTHER_METAINFO = dict(metainfo=dict(classes=CLASSES, palette=[(9, 9, 9), (99, 99, 99)]))
_DIFFERING_PARTS = concatenate(DET_DATASET, DET_DATASET | _OTHER_METAINFO | dict(indices=[0]))
_BALANCED = dict(type='ClassBalancedDataset', oversample_thr=0.5, dataset=DET_DATASET)
_FILTER = dict(type='FilterAnnotations', min_gt_bbox_wh=(1, 1))
_TIFF_LOADER = dict(LOAD_IMAGE, color_type='unchanged', to_float32=True)
_TENSOR_BOXES = [LOAD_IMAGE, LOAD_LABELS | dict(box_type=None), PACK_BOXES]

SINGLE_IMAGE_CASES = {
    'seg-nested-wrappers': make_seg_config(
        repeat(concatenate(SEG_DATASET, SEG_DATASET | dict(indices=[0]))),
        concatenate(SEG_DATASET | dict(indices=[0]), SEG_DATASET | dict(indices=[1, 2])),
    ),
    'seg-mosaic': make_seg_config(
        wrap_in_mosaic(_UNPACKED_SEG, dict(type='RandomMosaic', prob=0), PACK_MAPS)
    ),
    'seg-image-preprocessor': make_seg_config(
        model=SEGMENTOR | dict(data_preprocessor=dict(type='ImgDataPreprocessor', bgr_to_rgb=True))
    ),
    'seg-four-bands': make_multiband_config(4, '.tif', _TIFF_LOADER, bgr_to_rgb=True),
    'seg-four-bands-tifffile': make_multiband_config(
        4, '.tif', _TIFF_LOADER | dict(imdecode_backend='tifffile')
    ),
    'seg-five-bands': make_multiband_config(5, '.npy', dict(type='LoadImageFromNpyFile')),
    'seg-gray': make_multiband_config(
        1, '.png', dict(LOAD_IMAGE, color_type='grayscale'), mean=[128], std=[64]
    ),
    'det-differing-metainfo': make_det_config(
        _DIFFERING_PARTS,
        sampler=dict(type='MultiDataSampler', dataset_ratio=[1, 1]),
        batch_sampler=dict(type='MultiDataAspectRatioBatchSampler', num_datasets=2),
        batch_size=[1, 1],
    ),
    'det-nested-wrappers': make_det_config(
        concatenate(repeat(_BALANCED), DET_DATASET),
        sampler=dict(type='CustomSampleSizeSampler', dataset_size=[-1, 1]),
        batch_sampler=dict(type='AspectRatioBatchSampler'),
    ),
    'det-class-aware': make_det_config(_BALANCED, sampler=dict(type='ClassAwareSampler')),
    'det-mosaic-with-empty-images': make_det_config(
        wrap_in_mosaic(
            concatenate(_UNPACKED_DET | dict(ann_file='sparse.json')), RESIZE, _FILTER, PACK_BOXES
        ),
        sampler=dict(type='DefaultSampler', shuffle=False),
    ),
    'det-batch-augments': make_preprocessor_config(
        mean=None,
        std=None,
        batch_augments=[
            dict(type='BatchSyncRandomResize', random_size_range=(32, 96), interval=1),
            dict(type='BatchResize', scale=(96, 96)),
            dict(type='BatchFixedSizePad', size=(104, 104)),
        ],
    ),
    'det-boxinst': make_preprocessor_config(type='BoxInstDataPreprocessor'),
    'det-lines': make_preprocessor_config(
        DET_DATASET | dict(pipeline=_TENSOR_BOXES), type='LineDetDataProcessor'
    ),
    'det-soft-teacher': make_semi_supervised_config(
        'SoftTeacher', 'GroupMultiSourceSampler', 'teacher'
    ),
    'det-mean-teacher': make_semi_supervised_config(
        'SemiBaseDetector', 'MultiSourceSampler', 'student'
    ),
}
MULTI_IMAGE_CASES = {'tracker': make_tracker_config(), 'ReID model': make_reid_config()}
