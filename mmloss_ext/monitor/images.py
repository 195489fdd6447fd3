"""Recovers RGB images from the files and the preprocessed batches of any dataset."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

# These keep the band order of the file. Other loaders follow OpenCV, which returns BGR or BGRA.
_FILE_ORDER_LOADERS = (
    *('LoadImageFromNpyFile', 'LoadMultiChannelImageFromFiles', 'LoadBiomedicalData'),
    *('LoadBiomedicalImageFromFile', 'LoadSingleRSImageFromFile', 'LoadMultipleRSImageFromFile'),
)
_CHANNEL_SWAP_FLAGS = 'channel_conversion', '_channel_conversion'  # mmseg's and mmengine's


def _list_transforms(dataset: Dataset) -> list[Callable]:
    """The transforms of the first dataset inside any wrappers."""
    if hasattr(dataset, 'datasets'):
        return _list_transforms(dataset.datasets[0])
    if hasattr(dataset, 'dataset'):
        return _list_transforms(dataset.dataset)
    return getattr(getattr(dataset, 'pipeline', None), 'transforms', [])


def is_loaded_as_bgr(dataset: Dataset) -> bool:
    """Whether the pipeline of `dataset` reverses the first three bands of a file."""
    return not any(
        getattr(transform, 'imdecode_backend', None) == 'tifffile'
        or any(base.__name__ in _FILE_ORDER_LOADERS for base in type(transform).__mro__)
        for transform in _list_transforms(dataset)
        if 'Annotation' not in type(transform).__name__
    )


def select_central_slice(image: Tensor) -> Tensor:
    """`(C, H, W)` from an image of that shape, or from a `(C, D, H, W)` volume."""
    return image[:, image.shape[1] // 2] if image.ndim == 4 else image


def _convert_to_rgb(image: Tensor, is_bgr: bool) -> Tensor:
    """The first three bands. With fewer, the first band in gray."""
    image = select_central_slice(image)
    if len(image) < 3:
        return image[:1].expand(3, -1, -1)
    return image[:3].flip(0) if is_bgr else image[:3]


def load_rgb_image(dataset: Dataset, data_info: dict) -> Tensor:
    """An image of `dataset` at its stored size. Of an image pair, the last one."""
    for transform in _list_transforms(dataset):
        data_info = transform(data_info)
        if 'img' in data_info:
            break
    loaded = data_info['img']
    pixels = np.atleast_3d(loaded[-1] if isinstance(loaded, list) else loaded).astype('float32')
    image = torch.from_numpy(pixels)
    image = image if image.ndim == 4 else image.permute(2, 0, 1)  # volumes are channels-first
    return _convert_to_rgb(image, is_loaded_as_bgr(dataset))


def get_branch_preprocessor(preprocessor: nn.Module) -> nn.Module:
    """`preprocessor`, or the one that a MultiBranchDataPreprocessor applies to each branch."""
    return getattr(preprocessor, 'data_preprocessor', preprocessor)


def select_images(batch: dict) -> tuple[Sequence[Tensor], list | dict]:
    """The images of a preprocessed `batch` that the first loss call gets, and their data samples.

    These are the labeled branch in semi-supervised training, and the key frames of videos.
    """
    images, samples = batch['inputs'], batch['data_samples']
    if isinstance(images, Mapping):
        branch = 'sup' if 'sup' in images else next(iter(images))
        images, samples = images[branch], samples[branch]
    if isinstance(samples, dict):  # from mmyolo's collate_fn
        return images, samples
    if 'gt_label' in samples[0]:
        raise ValueError('Expected boxes or label maps, got gt_label. Remove draw_interval.')
    if not hasattr(samples[0], 'video_data_samples'):
        return images, samples
    key_indices = [video.get('key_frames_inds', [0])[0] for video in samples]
    return (
        [frames[index] for frames, index in zip(images, key_indices, strict=True)],
        [video[index] for video, index in zip(samples, key_indices, strict=True)],
    )


def restore_rgb_image(
    image: Tensor, preprocessor: nn.Module, is_bgr: bool, is_pair: bool = False
) -> Tensor:
    """Undo what `preprocessor` did to `image`. `is_bgr` is the band order that it received."""
    preprocessor = get_branch_preprocessor(preprocessor)
    image = select_central_slice(image).float()
    mean, std = (getattr(preprocessor, name, None) for name in ('mean', 'std'))
    if mean is not None and std is not None:
        image = image * std.view(-1, 1, 1) + mean.view(-1, 1, 1)
    if is_pair and len(image) == 6:
        image = image[3:]
    # mmseg swaps only images of three bands, and mmdet's swap drops any further bands.
    is_swapped = len(image) == 3 and any(getattr(preprocessor, x, 0) for x in _CHANNEL_SWAP_FLAGS)
    return _convert_to_rgb(image, is_bgr != is_swapped)
