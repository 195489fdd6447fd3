"""Reads and writes the result files of a comparison. The dataclass fields are their JSON keys."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ..runs.run_config import Settings, diff_settings, format_differences

FORMAT_VERSION = 1


@dataclass
class Run:
    """One finished training. A score that is not finite is None."""

    seed: int
    scores: dict[str, float | None]
    class_metric: str
    class_scores: dict[str, float | None]
    validation: list[dict]  # keys: iteration, scores
    training: list[dict]  # keys: iteration, loss, step_seconds
    environment: dict[str, str]

    @property
    def has_diverged(self) -> bool:
        """The loss is checked too, as a model with NaN weights still gets a finite score."""
        is_loss_nan = bool(self.training) and self.training[-1]['loss'] is None
        return is_loss_nan or set(self.scores.values()) == {None}


@dataclass
class Variant:
    name: str
    config: str
    settings: Settings
    runs: list[Run] = field(default_factory=list)
    failed_seeds: list[int] = field(default_factory=list)

    @property
    def valid_runs(self) -> list[Run]:
        return [run for run in self.runs if not run.has_diverged]

    def add_run(self, seed: int, run: Run | None) -> None:
        """The seed counts as failed if `run` is None or has diverged."""
        if run is None or run.has_diverged:
            self.failed_seeds = sorted({*self.failed_seeds, seed})
        else:
            self.failed_seeds = sorted(set(self.failed_seeds) - {seed})
            self.runs = sorted([*self.runs, run], key=lambda run: run.seed)


def write_json(path: Path, content: dict) -> None:
    """The write is atomic, so that a killed process leaves the previous file intact."""
    temporary_path = path.with_suffix('.partial')
    text = json.dumps({'format_version': FORMAT_VERSION} | content, allow_nan=False)
    temporary_path.write_text(text, 'utf-8')
    temporary_path.replace(path)


def read_json(path: Path) -> dict:
    try:
        content = json.loads(path.read_bytes())
        version = content.pop('format_version')
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f'Cannot read {path}: expected a JSON object with format_version, got {error!r}. '
            'Use a file that `mmloss compare` wrote.'
        ) from error
    if version != FORMAT_VERSION:
        raise ValueError(
            f'{path} has format_version={version!r}, expected {FORMAT_VERSION}. Upgrade mmloss_ext.'
        )
    return content


def save_study(path: Path, variants: list[Variant]) -> None:
    write_json(path, {'variants': [asdict(variant) for variant in variants]})


def load_study(path: Path) -> list[Variant]:
    """The variants of a result file, baseline first."""
    try:
        entries = read_json(path)['variants']
        return [Variant(**x | {'runs': [Run(**run) for run in x['runs']]}) for x in entries]
    except (KeyError, TypeError) as error:
        raise ValueError(
            f'Cannot read {path}: expected variants and their runs, got {error!r}. '
            'Use the results.json of a comparison.'
        ) from error


def extend_study(stored: list[Variant], requested: list[Variant]) -> list[Variant]:
    """The `requested` variants with their stored runs, followed by the other `stored` variants."""
    remaining = {variant.name: variant for variant in stored if variant.runs}
    for variant in requested:
        if previous := remaining.pop(variant.name, None):
            if changes := format_differences(diff_settings(previous.settings, variant.settings)):
                raise ValueError(
                    f'Variant {variant.name!r} has finished runs with other settings:{changes}\n'
                    'Revert the change, rename the variant, or use another --work-dir.'
                )
            variant.runs, variant.failed_seeds = previous.runs, previous.failed_seeds
    return [*requested, *remaining.values()]
