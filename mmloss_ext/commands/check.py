"""`mmloss check`."""

import argparse

from ..check import Finding, check_config, check_labels, require_data
from ..runs.launch import CONFIG_HELP, add_cfg_options, add_default_hooks, load_config

_SPLITS = 'train', 'val', 'test'


def _print_findings(path: str, findings: list[Finding]) -> list[Finding]:
    for finding in findings:
        print(f'{path}: {finding}')
    return findings


def _check_file(path: str, args: argparse.Namespace) -> bool:
    """Print the findings of one config file, and return whether it passes."""
    try:
        cfg = load_config(path, args.cfg_options)
        add_default_hooks(cfg)  # as `mmloss train` does
        findings = _print_findings(path, check_config(cfg))
        if args.data:
            require_data(cfg, _SPLITS)
            findings += _print_findings(path, check_labels(cfg, _SPLITS, read_all=True))
    except SystemExit as error:  # continue with the remaining configs
        print(error)
        return False
    except Exception as error:  # a config may hold any value and any class
        print(f'{path}: the check failed: {type(error).__name__}: {error}')
        return False
    if not findings:
        print(f'{path}: ok')
    return not any(finding.is_fault or args.strict for finding in findings)


def main() -> None:
    parser = argparse.ArgumentParser(
        description='Find errors in the losses and samplers of configs. Exits with 1 on an error.'
    )
    parser.add_argument('configs', nargs='+', metavar='CONFIG', help=CONFIG_HELP)
    parser.add_argument('--strict', action='store_true', help='also exit with 1 on a warning')
    parser.add_argument('--data', action='store_true', help='also check data files and all labels')
    add_cfg_options(parser)
    args = parser.parse_args()
    failure_count = sum(not _check_file(path, args) for path in args.configs)
    if len(args.configs) > 1:
        print(f'{failure_count} of {len(args.configs)} configs failed.')
    if failure_count:
        raise SystemExit(1)
