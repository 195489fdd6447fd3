"""Adds the checkpoint scheme `hfhub://`, for models on the Hugging Face Hub.

For a `ResNet` backbone:

    init_cfg=dict(type='Pretrained', checkpoint='hfhub://timm/resnet18.a1_in1k')

It extends the stock `Pretrained` initializer, because mmengine runs only that initializer last.
"""

from mmengine.runner import CheckpointLoader
from torch import Tensor

SCHEME = 'hfhub://'


@CheckpointLoader.register_scheme(prefixes=SCHEME)
def load_from_hub(filename: str, map_location: str | None = None) -> dict[str, Tensor]:
    try:
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file
    except ImportError as error:
        hint = 'Run pip install huggingface_hub safetensors'
        raise ImportError(f'checkpoint={filename!r} requires {error.name}. {hint}') from error
    return load_file(hf_hub_download(filename.removeprefix(SCHEME), 'model.safetensors'))
