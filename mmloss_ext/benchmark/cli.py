"""Time forward plus backward of the fused losses and their baselines, and count their GPU work."""

import argparse
import json
import logging
import re
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch

from ..ops.backend import get_backend, use_backend
from .launch_counter import Work, count_work
from .measure import (
    COMPILED,
    FUSED,
    ZERO_COST,
    Case,
    Measurement,
    Step,
    measure_once,
    measure_steps,
)

_SEG_SUITES = 'seg_torch', 'seg_full_size', 'seg', 'seg_validation', 'iteration'
_HEAD_SUITES = 'det_heads', 'roi_heads', 'mask_heads', 'maskformer_heads'
SUITES = *_SEG_SUITES, 'det_torch', 'det', *_HEAD_SUITES, 'embedding', 'recipes'
TORCH_BACKEND = 'ours, torch back end'
_STOCK_NAMES = 'mmseg', 'mmdet'
_MAX_REPEATED_MS = 10_000


def _find_cases(pattern: str) -> list[Case]:
    cases = []
    for suite in SUITES:
        try:
            cases += import_module(f'mmloss_ext.benchmark.{suite}').CASES
        except (ImportError, AssertionError) as error:  # no framework, or an unsupported mmcv
            print(f'Skipped the {suite} cases: {error}')
    return [case for case in cases if re.search(pattern, case.name, re.IGNORECASE)]


def _time_steps(
    steps: dict[str, Step], device: torch.device, rounds: int
) -> dict[str, Measurement]:
    """Omits the baselines that fail on these inputs, such as mmseg's focal loss on the CPU.

    Some baselines take minutes on the CPU. They compile nothing there, so one call suffices.
    """
    results, repeated = {}, {}
    for name, step in steps.items():
        is_baseline = name not in (FUSED, TORCH_BACKEND)
        try:
            results[name] = measure_once(step, device)
        except Exception as error:
            if not is_baseline:
                raise
            reason = str(error).splitlines()[0][:70] if str(error) else repr(error)
            print(f'  {name:<27}fails: {reason}')
            continue
        if not is_baseline or device.type != 'cpu' or results[name].median_ms < _MAX_REPEATED_MS:
            repeated[name] = step
    return results | measure_steps(repeated, device, rounds) if rounds else results


def _measure_bytes_per_ms(device: torch.device) -> float:
    source = torch.ones(1 << 26, device=device)
    target = torch.empty_like(source)
    copy = measure_steps({FUSED: lambda: target.copy_(source)}, device, rounds=3)[FUSED]
    return 8 * len(source) / copy.median_ms


def _count_all_work(steps: dict[str, Step]) -> dict[str, Work]:
    """Count fused steps as on a GPU with Triton. `torch.compile`'s launches are not observable."""
    fused = {name for name in steps if name.startswith(FUSED) and name != TORCH_BACKEND}
    return {
        name: count_work(step, triton=name in fused)
        for name, step in steps.items()
        if name not in (COMPILED, ZERO_COST) and (name not in fused or find_spec('triton'))
    }


def _format_row(name: str, times: dict[str, Measurement], work: Work | None) -> str:
    row = f'  {name:<27}'
    result, fused = times.get(name), times.get(FUSED)
    if result:
        row += f'{result.median_ms:10.3f} ms +- {result.spread_ms / 2:<8.3f}'
        if result.device_ms is not None:
            row += f'host {result.host_ms:8.3f} ms, device {result.device_ms:8.3f} ms'
        row += '' if result.peak_mib is None else f'{result.peak_mib:8.1f} MiB'
    if work:
        row += f'{work.launches:6} launches{work.syncs:4} syncs{work.bytes / 2**20:9.1f} MiB moved'
    if result and fused and name != FUSED:
        row += f'{result.median_ms / fused.median_ms:8.1f}x our time'
        if result.peak_mib and fused.peak_mib and fused.peak_mib >= 1:
            row += f', {result.peak_mib / fused.peak_mib:.1f}x our memory'
    return row


def _format_saving(times: dict[str, Measurement]) -> str:
    """Compare the time that acceleration saves with the time that a zero-cost loss would."""
    stock_ms = next(times[name].median_ms for name in times if name in _STOCK_NAMES)
    saved_ms, max_saved_ms = (stock_ms - times[name].median_ms for name in (FUSED, ZERO_COST))
    return f'  ours saves {saved_ms:.1f} ms of the {max_saved_ms:.1f} ms that a {ZERO_COST} saves'


def _run_case(case: Case, device: torch.device, rounds: int, is_timed: bool) -> dict[str, dict]:
    steps = case.build(device)
    steps = {FUSED: steps[FUSED], TORCH_BACKEND: use_backend('torch')(steps[FUSED])} | steps
    times = _time_steps(steps, device, rounds if is_timed else 0)
    work = _count_all_work({name: steps[name] for name in times})
    reported_times = times if is_timed else {}
    results = {}
    for name in times:
        print(_format_row(name, reported_times, work.get(name)), flush=True)
        records = filter(None, (reported_times.get(name), work.get(name)))
        results[name] = {key: x for record in records for key, x in vars(record).items()}
    if ZERO_COST in reported_times and reported_times.keys() & _STOCK_NAMES:
        print(_format_saving(times))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('pattern', nargs='?', default='', help='regular expression on case names')
    parser.add_argument('--device', default='cpu', type=torch.device, help='cpu, cuda or cuda:N')
    parser.add_argument('--threads', type=int, help="thread count; default: torch's own")
    parser.add_argument('--rounds', type=int, default=5, help='timing rounds per implementation')
    parser.add_argument('--count', action='store_true', help='count the work without timing')
    parser.add_argument('--list', action='store_true', help='print the case names and exit')
    parser.add_argument('--json', type=Path, help='also write the results to this file')
    args = parser.parse_args()
    is_cuda = args.device.type == 'cuda'
    if is_cuda and not torch.cuda.is_available():
        parser.error('--device cuda requires a CUDA build of torch and a GPU. Use --device cpu.')
    if args.rounds < 2:
        parser.error(f'--rounds must be at least 2 to measure the spread, got {args.rounds}.')
    cases = _find_cases(args.pattern)
    if not cases:
        parser.error(f'No case name matches pattern={args.pattern!r}. See --list.')
    if args.list:
        print('\n'.join(case.name for case in cases))
        return
    cases = [case for case in cases if is_cuda or not case.needs_gpu]
    if not cases:
        parser.error(f'The cases that match {args.pattern!r} require a GPU. Use --device cuda.')
    if args.threads:
        torch.set_num_threads(args.threads)
    logging.disable(logging.INFO)

    hardware = torch.cuda.get_device_name(args.device) if is_cuda else 'CPU'
    backend = get_backend(torch.empty(0, device=args.device)).NAME
    setup = f'{hardware}, threads: {torch.get_num_threads()}, torch {torch.__version__}'
    print(f'{setup}, kernels: {backend}. Median +- half the interquartile range.')
    if not find_spec('triton'):
        print('Install Triton to count the work of its kernels too: pip install triton')
    bandwidth = _measure_bytes_per_ms(args.device)
    results = {}
    for case in cases:
        floor = f' (bandwidth floor {case.floor_bytes / bandwidth:.3f} ms)'
        print(case.name + floor if case.floor_bytes else case.name)
        results[case.name] = _run_case(case, args.device, args.rounds, is_timed=not args.count)
        if args.json:
            args.json.write_text(json.dumps({'setup': setup, 'cases': results}, indent=1), 'utf-8')
