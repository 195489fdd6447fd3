"""Runs a trained model and its losses on whole images, one at a time."""

import bisect
import copy
import random
from collections.abc import Iterator, Sequence
from contextlib import closing
from operator import itemgetter
from typing import NamedTuple

import torch
from mmengine.config import Config, ConfigDict
from mmengine.dataset import BaseDataset, ConcatDataset, pseudo_collate
from mmengine.device import get_device
from mmengine.logging import MessageHub
from mmengine.model import BaseModel, revert_sync_batchnorm
from mmengine.registry import DATASETS, MODELS, init_default_scope
from mmengine.runner import CheckpointLoader, set_random_seed
from mmengine.structures import BaseDataElement
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..acceleration import accelerate
from ..integration.scopes import get_framework, get_scope
from ..integration.stock import is_stock_class
from ..runs.datasets import filter_transforms
from ..seg.head_specs import has_base_loss
from .class_names import get_class_name, merge_class_names
from .images import get_branch_preprocessor, load_rgb_image
from .pipelines import list_dataset_configs
from .recording import Recording


def build_dataset(cfg: Config, split: str, as_evaluated: bool = False) -> ConcatDataset:
    """Labels keep their stored size if `as_evaluated`, and are otherwise resized with the image."""
    configs = list_dataset_configs(cfg, split, as_evaluated)
    datasets = [DATASETS.build(copy.deepcopy(config)) for config in configs]
    return ConcatDataset(datasets, ignore_keys=[key for x in datasets for key in x.metainfo])


def get_part(dataset: ConcatDataset, index: int) -> BaseDataset:
    """The concatenated dataset that holds item `index`."""
    return dataset.datasets[bisect.bisect_right(dataset.cumulative_sizes, index)]


def get_class_names(cfg: Config, dataset: ConcatDataset) -> list[str]:
    """The dataset's classes, or the channels that `LabelsToChannels` merges them into."""
    names = merge_class_names([part.metainfo for part in dataset.datasets])
    pipeline = list_dataset_configs(cfg, 'val', as_evaluated=True)[0]['pipeline']
    for transform in filter_transforms(pipeline, 'LabelsToChannels'):
        channels = transform['channels']
        names = [' + '.join(get_class_name(names, x) for x in labels) for labels in channels]
        if len(names) == 1:
            names.insert(0, 'other')
    return names


def select_indices(dataset: ConcatDataset, limit: int | None) -> Sequence[int]:
    count = min(limit or len(dataset), len(dataset))
    return sorted(random.Random(0).sample(range(len(dataset)), count))


def iterate_items(
    dataset: ConcatDataset, indices: Sequence[int], loader_config: dict
) -> Iterator[tuple[int, dict]]:
    """Each index with its item, loaded by the `num_workers` of `loader_config`."""
    num_workers = loader_config.get('num_workers', 0)
    loader = DataLoader(dataset, sampler=indices, num_workers=num_workers, collate_fn=itemgetter(0))
    return zip(indices, loader, strict=True)


def build_model(cfg: Config, checkpoint_path: str) -> BaseModel:
    """The model in loss mode, with the weights and the training progress of the checkpoint."""
    init_default_scope(get_scope(cfg))
    model_config = copy.deepcopy(cfg.model)
    if 'data_preprocessor' in cfg:
        model_config.setdefault('data_preprocessor', cfg.data_preprocessor)
    model = revert_sync_batchnorm(MODELS.build(model_config))
    checkpoint = CheckpointLoader.load_checkpoint(checkpoint_path, 'cpu')
    weights = checkpoint.get('state_dict', checkpoint)
    for name, parameter in model.named_parameters():
        shape = tuple(weights[name].shape) if name in weights else 'no such key'
        if shape != parameter.shape:
            raise ValueError(
                f'Checkpoint {checkpoint_path} does not match the config: expected {name} of shape '
                f'{tuple(parameter.shape)}, got {shape}. Use the config that it was trained with.'
            )
    model.load_state_dict(weights, strict=False)  # it may hold the buffers of another loss
    if 'message_hub' in checkpoint:
        runtime_info = checkpoint['message_hub']['runtime_info']
        MessageHub.get_current_instance().update_info_dict(runtime_info)
    if get_framework(cfg) == 'mmseg':
        accelerate(model)  # only fused losses expose their loss maps
        if not getattr(model, 'test_cfg', None):  # mmseg cannot predict without one
            model.test_cfg = ConfigDict(mode='whole')
    model = select_evaluated_model(model.to(get_device()))
    set_loss_mode(model)
    return model


def select_evaluated_model(model: BaseModel) -> BaseModel:
    """`model`, or the teacher or student that a semi-supervised `model` validates.

    That one gets the data preprocessor of a single branch, so `model` is modified.
    """
    if not hasattr(model, 'semi_test_cfg'):
        return model
    is_teacher = (model.semi_test_cfg or {}).get('predict_on', 'teacher') == 'teacher'
    detector = model.teacher if is_teacher else model.student
    detector.data_preprocessor = get_branch_preprocessor(model.data_preprocessor)
    return detector


def set_loss_mode(model: BaseModel) -> None:
    """Training mode, which some heads need for their losses, without its randomness and updates."""
    for module in model.train().modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) or 'Drop' in type(module).__name__:
            module.eval()
    preprocessor = model.data_preprocessor
    preprocessor.batch_augments = None
    if padding := getattr(preprocessor, 'test_cfg', None):  # mmseg's padding of whole images
        preprocessor.size = padding.get('size')
        preprocessor.size_divisor = padding.get('size_divisor')


def _compute_loss_terms(model: BaseModel, inputs: Tensor, data_samples: list) -> dict:
    """Uses sliding windows if validation does, and if the head's loss takes the joined logits."""
    is_sliding = hasattr(model, 'slide_inference') and (model.test_cfg or {}).get('mode') == 'slide'
    if not (is_sliding and has_base_loss(model.decode_head)):
        return model(inputs, data_samples, mode='loss')
    # Without pad_shape, the head resizes each window's logits to the size of the window.
    logits = model.slide_inference(inputs, [{'img_shape': inputs.shape[2:]}])
    terms = model.decode_head.loss_by_feat(logits, data_samples)
    return {f'decode.{name}': value for name, value in terms.items()}


def _shift_boxes_by_border(sample: BaseDataElement) -> None:
    """In test mode, `RandomCenterCropPad` moves the image by `border`, but not its boxes."""
    top, _, left, _ = map(float, sample.border)
    boxes = sample.gt_instances.bboxes
    sample.gt_instances.bboxes = boxes + boxes.new_tensor([left, top, left, top])


@torch.no_grad()
def compute_image_losses(model: BaseModel, item: dict, cfg: Config) -> dict[str, float]:
    """The total loss of one dataset item, and its terms."""
    set_random_seed(0)  # so that a random sampler selects the same examples for the visualization
    preprocessor = model.data_preprocessor
    # In training mode, a preprocessor such as mmyolo's takes only the format of its collate_fn.
    is_training = is_stock_class(type(preprocessor)) or 'collate_fn' not in cfg.train_dataloader
    batch = preprocessor(pseudo_collate([item]), is_training)
    if 'border' in item['data_samples']:
        _shift_boxes_by_border(batch['data_samples'][0])
    terms = model.parse_losses(_compute_loss_terms(model, **batch))[1]
    return {name: float(value) for name, value in terms.items() if 'loss' in name}


def record_image(model: BaseModel, item: dict, cfg: Config) -> Recording:
    with closing(Recording(model, for_drawing=True)) as recording:
        compute_image_losses(model, item, cfg)
    recording.raise_observer_error()
    return recording


def get_horizontal_boxes(boxes: object) -> Tensor:
    """`(N, 4)` corners on the CPU. mmrotate's boxes and quadrilaterals give their enclosing box."""
    values = torch.as_tensor(getattr(boxes, 'tensor', boxes)).detach().float().cpu()
    if values.shape[1] == 5:
        centers, sizes, angles = values.split([2, 2, 1], 1)
        radii = (sizes * angles.cos().abs() + sizes.flip(1) * angles.sin().abs()) / 2
        return torch.cat([centers - radii, centers + radii], 1)
    if values.shape[1] == 8:
        return torch.cat(values.view(-1, 4, 2).aminmax(dim=1), 1)
    return values


def get_image_path(sample: BaseDataElement) -> str:
    """For open-cd's image pairs, the path of the last image."""
    return sample.img_path[-1] if isinstance(sample.img_path, list) else sample.img_path


@torch.no_grad()
def predict_item(model: BaseModel, item: dict) -> BaseDataElement:
    """The item's data sample with the validation predictions, on the CPU."""
    try:
        sample = model.eval().test_step(pseudo_collate([item]))[0].cpu()
    finally:
        set_loss_mode(model)
    if 'seg_logits' in sample and not sample.seg_logits.data.isfinite().all():
        raise ValueError(
            f'Expected finite seg_logits for {sample.img_path}, got NaN or infinity. '
            'Use a checkpoint that has not diverged.'
        )
    for instances in map(sample.get, ('gt_instances', 'pred_instances', 'ignored_instances')):
        if instances is not None and 'bboxes' in instances:
            instances.bboxes = get_horizontal_boxes(instances.bboxes)
    predicted = sample.get('pred_instances')
    if predicted and 'masks' in predicted and not predicted.bboxes.any():  # as in SOLO
        from mmdet.structures.mask import mask2bbox

        predicted.bboxes = mask2bbox(predicted.masks)
    return sample


def has_box_prediction(sample: BaseDataElement) -> bool:
    """Whether `sample` has labeled and predicted boxes."""
    return all('bboxes' in sample.get(key, ()) for key in ('gt_instances', 'pred_instances'))


def has_map_prediction(sample: BaseDataElement) -> bool:
    """Whether `sample` has the label map and the logits of a 2-D image."""
    return 'gt_sem_seg' in sample and 'seg_logits' in sample and len(sample.ori_shape) == 2


def get_ignore_index(model: nn.Module) -> int:
    head = getattr(model, 'decode_head', None)
    return getattr(head[-1] if isinstance(head, nn.ModuleList) else head, 'ignore_index', 255)


class ImagePrediction(NamedTuple):
    """The inputs of a visualization of labels and predictions."""

    image: Tensor  # (3, H, W) in RGB, at its stored size
    sample: BaseDataElement
    class_names: Sequence[str]
    ignore_index: int


def predict_image(
    model: BaseModel, dataset: ConcatDataset, index: int, class_names: Sequence[str]
) -> ImagePrediction:
    """`dataset` must be built with `as_evaluated=True`."""
    image = load_rgb_image(get_part(dataset, index), dataset.get_data_info(index))
    sample = predict_item(model, dataset[index])
    return ImagePrediction(image, sample, class_names, get_ignore_index(model))
