"""The distinct configurations of heads and losses in the frameworks' model zoos."""

import re
from contextlib import suppress
from functools import cache

from mmengine.config import Config

from mmloss_ext.check.config_tree import get_option_name, walk_config
from mmloss_ext.config_lookup import get_config_directory


@cache
def load_zoo_configs(framework):
    """Return every config that has a model and can be read."""
    configs = {}
    directory = get_config_directory(framework)
    for path in sorted(directory.rglob('*.py')):
        with suppress(FileNotFoundError):  # some name a base that is not there
            if '_base_' not in path.parts and 'model' in (cfg := Config.fromfile(path)):
                configs[path.relative_to(directory).as_posix()] = cfg
    return configs


def list_heads(model):
    return [
        (key, node)
        for key, node in walk_config('model', model)
        if re.search('head$|stages$', get_option_name(key)) and 'type' in node and 'cfg' not in key
    ]
