"""Generate two small datasets, then train a segmentor and a detector on them with OHEM."""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..demo.cityscapes import write_cityscapes
from ..demo.voc import write_voc

# For each task: the dataset generator, the config, the metric's key and its factor to percent.
TASKS = {
    'segmentation': (write_cityscapes, 'fpn_ohem_streets', 'mIoU', 1),
    'detection': (write_voc, 'faster-rcnn_ohem_shapes', 'pascal_voc/mAP', 100),
}


def run_task(task: str, work_dir: Path) -> str:
    write_dataset, config, metric, percent_factor = TASKS[task]
    write_dataset(work_dir / 'data')
    log = work_dir / 'console.log'
    print(f'Training {task} with the config {config}. Log: {log}', flush=True)
    command = [sys.executable, '-m', 'mmloss_ext', 'train', config]
    command += ['--work-dir', str(work_dir), '--cfg-options', f'data_root="{work_dir / "data"}"']
    with log.open('wb') as output:
        # The tasks run concurrently, and models this small gain nothing from more threads.
        environment = os.environ | {'OMP_NUM_THREADS': '1'}
        process = subprocess.run(command, stdout=output, stderr=output, env=environment)
    if process.returncode:
        log_tail = log.read_text(errors='replace')[-3000:]
        raise SystemExit(f'{log_tail}\nThe {task} run exited with code {process.returncode}.')
    last_record = max(work_dir.glob('*/vis_data/scalars.json')).read_text().splitlines()[-1]
    score = json.loads(last_record)[metric] * percent_factor
    return f'{task}: validation {metric.rpartition("/")[2]} {score:.1f}'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--work-dir', type=Path, default=Path('work_dirs/demo'))
    work_dir = parser.parse_args().work_dir
    with ThreadPoolExecutor() as pool:
        print('\n'.join(pool.map(run_task, TASKS, [work_dir / task for task in TASKS])))
