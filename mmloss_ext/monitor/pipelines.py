"""Derives from a config the datasets that load whole images with their labels."""

from mmengine.config import Config

from ..runs.datasets import LeafDataset, filter_transforms, iter_leaf_datasets

# The losses, the predictions and the reports read these, whichever keys the config packs.
_REQUIRED_META_KEYS = (
    *('img_id', 'img_path', 'ori_shape', 'img_shape'),
    *('scale_factor', 'flip', 'flip_direction'),
)
_UNSUPPORTED_MODELS = {  # by the transform that packs their validation inputs
    'PackTrackInputs': 'a tracker, which is validated on videos. Use the config of its detector',
    'PackReIDInputs': 'a ReID model, whose losses and predictions compare several images',
}


def _list_labeled_leaves(cfg: Config, split: str) -> list[LeafDataset]:
    """Omits the unlabeled images of semi-supervised training, unless there are no others."""
    leaves = list(iter_leaf_datasets(cfg[f'{split}_dataloader'].dataset))
    labeled = [x for x in leaves if not filter_transforms(x.transforms, 'LoadEmptyAnnotations')]
    return labeled or leaves


def _is_label_loader(transform: dict) -> bool:
    is_other = filter_transforms([transform], 'FilterAnnotations', 'LoadTextAnnotations')
    return bool(filter_transforms([transform], 'Annotation')) and not is_other


def _extend_meta_keys(pack: dict, training: list[dict]) -> dict:
    """Add the keys that the training pipeline packs, such as the text of a grounding model."""
    packs = [pack, *filter_transforms(training, 'Pack')]
    keys = [key for transform in packs for key in transform.get('meta_keys', ())]
    if not keys:
        return pack
    return {**pack, 'meta_keys': sorted({*keys, *_REQUIRED_META_KEYS})}


def _build_pipeline(training: list[dict], validation: list[dict], as_evaluated: bool) -> list[dict]:
    """The `validation` transforms, with the label transforms of `training`."""
    load_labels = [*filter(_is_label_loader, training)] or [*filter(_is_label_loader, validation)]
    transforms = [
        transform
        for transform in validation
        if not (_is_label_loader(transform) or filter_transforms([transform], 'FilterAnnotations'))
    ]
    pack_indices = [i for i, x in enumerate(transforms) if filter_transforms([x], 'Pack')]
    end = max(pack_indices, default=len(transforms) - 1) + 1
    start = next((i for i, x in enumerate(transforms) if filter_transforms([x], 'Load')), 0) + 1
    load_image, middle = transforms[:start], transforms[start : end - 1]
    pack = _extend_meta_keys(transforms[end - 1], training)
    if as_evaluated:
        return [*load_image, *middle, *load_labels, pack, *transforms[end:]]
    generate_edges = filter_transforms(training, 'GenerateEdge')
    return [*load_image, *load_labels, *middle, *generate_edges, pack, *transforms[end:]]


def check_single_image_model(cfg: Config) -> None:
    """Raise ValueError if the config's model has no loss and no prediction for a single image."""
    for leaf in iter_leaf_datasets(cfg.val_dataloader.dataset):
        for pack_type, description in _UNSUPPORTED_MODELS.items():
            if filter_transforms(leaf.transforms, pack_type):
                raise ValueError(f'Expected a model of single images, got {description}.')


def list_dataset_configs(cfg: Config, split: str, as_evaluated: bool) -> list[dict]:
    """The distinct labeled datasets of `split`, without their wrappers and augmentations."""
    first_leaves = {name: _list_labeled_leaves(cfg, name)[0] for name in ('train', 'val')}
    configs = []
    for leaf in _list_labeled_leaves(cfg, split):
        leaves = first_leaves | {split: leaf}
        training, validation = leaves['train'].transforms, leaves['val'].transforms
        pipeline = _build_pipeline(training, validation, as_evaluated)
        # Without test_mode, a dataset replaces an image that its pipeline drops with a random one.
        config = {**leaf.config, 'pipeline': pipeline, 'test_mode': True}
        if config not in configs:
            configs.append(config)
    return configs
