"""Whole training iterations of unedited mmseg recipes in which the loss is a large fraction."""

import copy
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from mmengine import Config, DefaultScope, MessageHub
from mmengine.model import BaseModel, revert_sync_batchnorm
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from mmengine.registry import MODELS
from mmengine.structures import PixelData
from mmseg.structures import SegDataSample
from torch import Tensor
from torch.utils._pytree import tree_flatten

from ..acceleration import accelerate
from ..config_lookup import stock_config
from .measure import FUSED, ZERO_COST, Case, Step
from .seg_inputs import Shape


def _make_seg_samples(recipe: 'Recipe', model: BaseModel) -> list[SegDataSample]:
    shape = Shape(recipe.batch_size, model.num_classes, (1, 1), recipe.image_size)
    labels = shape.make_inputs(torch.device('cpu'))[1][:, None]
    edges = (labels != labels.roll(2, 2)) | (labels != labels.roll(2, 3))
    return [
        SegDataSample(gt_sem_seg=PixelData(data=image), gt_edge_map=PixelData(data=edge.long()))
        for image, edge in zip(labels, edges, strict=True)
    ]


class Recipe(NamedTuple):
    config: str
    batch_size: int
    image_size: tuple[int, int]
    make_samples: Callable[..., list] = _make_seg_samples  # called with the recipe and the model


def _compute_zero_cost_loss(*outputs: object, **kwargs: object) -> dict[str, Tensor]:
    """The mean of each of a head's outputs, so that the backward pass reaches the same layers."""
    tensors = [x for x in tree_flatten((outputs, kwargs))[0] if getattr(x, 'requires_grad', False)]
    return {'loss': 1e-3 * torch.stack([tensor.mean().float() for tensor in tensors]).sum()}


def _compute_zero_cost_roi_loss(*outputs: object, **kwargs: object) -> dict[str, dict]:
    loss = _compute_zero_cost_loss(*outputs, **kwargs)['loss']
    key = 'loss_mask' if 'mask_preds' in kwargs else 'loss_bbox'
    return {key: {key: loss}}


def _remove_losses(model: BaseModel) -> BaseModel:
    """No loss can be faster than this. A RoI head still samples, because its layers need RoIs."""
    for module in model.modules():
        if hasattr(module, 'loss_by_feat'):
            module.loss_by_feat = _compute_zero_cost_loss
        if hasattr(module, 'loss_and_target'):
            module.loss_and_target = _compute_zero_cost_roi_loss
    return model


def build_steps(recipe: Recipe, use_amp: bool, device: torch.device) -> dict[str, Step]:
    """The batch is on `device` already, so a step includes no data loading."""
    torch.manual_seed(0)
    scope = recipe.config.partition('::')[0]
    config = Config.fromfile(stock_config(recipe.config))
    if scope == 'mmseg':
        config.model.data_preprocessor.size = recipe.image_size
    config.model.data_preprocessor.pop('batch_augments', None)  # YOLOX's would vary the size
    with DefaultScope.overwrite_default_scope(scope), warnings.catch_warnings():
        warnings.simplefilter('ignore')
        stock = revert_sync_batchnorm(MODELS.build(config.model)).to(device).train()
    if hasattr(stock, 'level_embed'):  # DINO leaves it to init_weights, which downloads a backbone
        torch.nn.init.normal_(stock.level_embed)
    samples = [sample.to(device) for sample in recipe.make_samples(recipe, stock)]
    images = torch.randint(256, (len(samples), 3, *recipe.image_size), dtype=torch.uint8).to(device)
    MessageHub.get_current_instance().update_info('iter', 0)

    def make_step(model: BaseModel) -> Step:
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.SGD(parameters, lr=1e-8, momentum=0.9)
        # A fixed scale, because a dynamic one skips the optimizer in its first steps.
        wrapper = AmpOptimWrapper(1.0, optimizer=optimizer) if use_amp else OptimWrapper(optimizer)

        def run_step() -> object:
            previous_setting = torch.backends.cudnn.benchmark
            torch.backends.cudnn.benchmark = config.env_cfg.get('cudnn_benchmark', False)
            try:
                batch = {'inputs': list(images), 'data_samples': list(samples)}
                return model.train_step(batch, wrapper)
            finally:
                torch.backends.cudnn.benchmark = previous_setting

        return run_step

    models = {
        FUSED: accelerate(copy.deepcopy(stock)),
        ZERO_COST: _remove_losses(accelerate(copy.deepcopy(stock))),
        scope: stock,
    }
    return {name: make_step(model) for name, model in models.items()}


_CONFIGS = {
    'SegFormer-B0, 150 classes': 'mmseg::segformer_mit-b0_8xb2-160k_ade20k-512x512',
    'DDRNet-23-slim': 'mmseg::ddrnet_23-slim_in1k-pre_2xb6-120k_cityscapes-1024x1024',
    'BiSeNetV2': 'mmseg::bisenetv2_fcn_4xb4-160k_cityscapes-1024x1024',
}
_RECIPES = {name: Recipe(config, 2, (512, 512)) for name, config in _CONFIGS.items()}
CASES = [
    Case(f'unedited iteration: {name}, 2x3x512x512', partial(build_steps, recipe, False))
    for name, recipe in _RECIPES.items()
]
