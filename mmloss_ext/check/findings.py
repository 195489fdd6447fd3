"""The errors and warnings that a check reports."""

import os
import sys
from typing import NamedTuple


class Finding(NamedTuple):
    """An error (`is_fault=True`) is certainly wrong. A warning is probably unintended.

    `key` is the dotted config key, as `--cfg-options` takes it. `message` states the problem,
    then the fix.
    """

    key: str
    message: str
    is_fault: bool

    def __str__(self) -> str:
        return f'{"fault" if self.is_fault else "warning"}: {self.key}: {self.message}'


def make_error(key: str, message: str) -> Finding:
    return Finding(key, message, is_fault=True)


def make_warning(key: str, message: str) -> Finding:
    return Finding(key, message, is_fault=False)


def report_findings(findings: list[Finding], exit_message: str) -> None:
    """Exit with the findings and `exit_message` if one is an error. Otherwise rank 0 prints."""
    lines = '\n'.join(map(str, findings))
    if any(finding.is_fault for finding in findings):
        raise SystemExit(f'{lines}\n{exit_message.strip()}')
    # The process group does not exist yet, so the launcher's variables give the rank.
    if lines and os.environ.get('RANK', os.environ.get('SLURM_PROCID', '0')) == '0':
        print(lines, file=sys.stderr)
