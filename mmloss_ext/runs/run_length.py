"""Applies a config's `max_iters` or `max_epochs` to the loop and the schedule that it inherits."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import combinations

from mmengine.config import Config
from mmengine.logging import print_log

from .config_entries import iter_entries

_LENGTH_KEYS = 'max_iters', 'max_epochs'
_EPOCH_HOOK_KEYS = 'switch_epoch', 'num_last_epochs'


def _get_loop(cfg: Config) -> dict:
    return cfg.get('train_cfg') or {}


def _list_options(node: object) -> list[tuple[str, object]]:
    """Omits `_scope_`, which mmengine adds to what a config inherits from another package."""
    return [(x.key, x.parent[x.name]) for x in iter_entries(node) if x.name != '_scope_']


def _is_reassigned(cfg: Config, base: Config, key: str) -> bool:
    return key in cfg and cfg[key] != base.get(key)


def _require_same_unit(cfg: Config, base: Config) -> None:
    loop = _get_loop(cfg)
    for key, other_key in _LENGTH_KEYS, _LENGTH_KEYS[::-1]:
        if other_key not in loop or other_key not in _get_loop(base):
            continue
        # A child may compute the length of the loop from a variable in the other unit.
        has_inherited_length = loop[other_key] == _get_loop(base)[other_key]
        is_length_set = not has_inherited_length or _is_reassigned(cfg, base, other_key)
        if key in loop or (_is_reassigned(cfg, base, key) and not is_length_set):
            raise SystemExit(
                f'{cfg.filename} sets {key}, but inherits a training loop with {other_key}='
                f'{loop[other_key]}. Set {other_key}, or replace train_cfg with _delete_=True and '
                'give it a new param_scheduler.'
            )


def _apply_variable(cfg: Config, base: Config) -> None:
    loop = _get_loop(cfg)
    for key in _LENGTH_KEYS:
        is_inherited = key in loop and loop[key] == _get_loop(base).get(key)
        if is_inherited and _is_reassigned(cfg, base, key):
            loop[key] = cfg[key]


def _scale_scheduler(scheduler: dict, ratio: Fraction) -> None:
    old_begin = scheduler.get('begin', 0)
    begin = int(old_begin * ratio)
    if old_begin:
        scheduler['begin'] = begin
    if old_end := scheduler.get('end'):  # LinearLR needs two steps to reach its final value
        scheduler['end'] = max(int(old_end * ratio), begin + min(old_end - old_begin, 2))
    if old_period := scheduler.get('T_max'):
        is_whole_interval = old_end and old_period == old_end - old_begin
        period = scheduler['end'] - begin if is_whole_interval else round(old_period * ratio)
        scheduler['T_max'] = max(period, 1)
    if 'milestones' in scheduler:
        scheduler['milestones'] = [max(round(x * ratio), 1) for x in scheduler['milestones']]


def _scale_schedule(cfg: Config, base: Config, key: str) -> None:
    """Scale the schedulers that count in the unit of `key`, and the hooks that name an epoch."""
    ratio = Fraction(_get_loop(cfg)[key]) / Fraction(_get_loop(base)[key])
    by_epoch = key == 'max_epochs'
    schedule = cfg.param_scheduler
    for scheduler in schedule if isinstance(schedule, list) else [schedule]:
        if ratio != 1 and scheduler.get('by_epoch', True) == by_epoch:
            _scale_scheduler(scheduler, ratio)
    if _list_options(schedule) != _list_options(base.param_scheduler):
        print_log(f'{key} scales the inherited param_scheduler to {schedule}', logger='current')
    hooks = cfg.get('custom_hooks')
    if by_epoch and _list_options(hooks) == _list_options(base.get('custom_hooks')):
        for entry in iter_entries(hooks):
            if entry.name in _EPOCH_HOOK_KEYS:
                entry.parent[entry.name] = round(entry.parent[entry.name] * ratio)


def apply_run_length(cfg: Config, bases: Sequence[Config]) -> None:
    """`bases` begins with the deepest, so the first with the schedule has its original length."""
    for base in bases:
        _require_same_unit(cfg, base)
    for base, child in combinations([*bases, cfg], 2):
        _apply_variable(child, base)
    schedule = _list_options(cfg.get('param_scheduler'))
    for base in bases:
        key = next((x for x in _LENGTH_KEYS if x in _get_loop(cfg) and x in _get_loop(base)), None)
        if key and schedule and schedule == _list_options(base.get('param_scheduler')):
            _scale_schedule(cfg, base, key)
            return
