"""Inject label errors into a copy of CamVid or BCCD, and measure how well the audit finds them."""

import argparse
import json
import random
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image
from scipy import ndimage

KINDS = 'missing', 'spurious', 'wrong class', 'misplaced'
ERROR_FRACTION = 0.08  # of the training images, for each kind


def _select_region(labels: np.ndarray, rng: random.Random) -> tuple[int, np.ndarray]:
    """The label and mask of a connected component that covers 0.5% to 10% of the image."""
    regions = []
    for label in np.unique(labels[labels != 255]).tolist():
        components, count = ndimage.label(labels == label)
        areas = np.bincount(components.ravel()) / labels.size
        regions += [(label, components == i) for i in range(1, count + 1) if 0.005 < areas[i] < 0.1]
    return rng.choice(regions)


def _corrupt_mask(path: Path, other_path: Path, kind: str, rng: random.Random) -> None:
    """A spurious region is copied from the labels in `other_path`."""
    labels = np.array(Image.open(path))
    source = np.array(Image.open(other_path)) if kind == 'spurious' else labels
    label, region = _select_region(source, rng)
    if kind in ('missing', 'misplaced'):  # fill the region with the nearest other label
        gap = region | (labels == 255) | (labels == label)
        nearest = ndimage.distance_transform_edt(gap, return_distances=False, return_indices=True)
        labels[region] = labels[tuple(nearest)][region]
    if kind == 'misplaced':
        sizes = map(np.ptp, region.nonzero())
        region = ndimage.shift(region, [rng.choice([-0.3, 0.3]) * size for size in sizes], order=0)
    if kind == 'spurious' and (overlap := (labels[region] == label).mean()) > 0.2:
        raise IndexError(f'Label {label} covers {overlap:.2f} of the region, expected at most 0.2.')
    if kind != 'missing':
        labels[region] = (label + rng.randrange(1, 11)) % 11 if kind == 'wrong class' else label
    Image.fromarray(labels).save(path)


def _corrupt_boxes(path: Path, other_path: Path, kind: str, rng: random.Random) -> None:
    """The class is sampled first, as nearly all boxes are red blood cells."""
    root = ElementTree.parse(path).getroot()
    objects = (ElementTree.parse(other_path) if kind == 'spurious' else root).findall('object')
    name = rng.choice(sorted({x.findtext('name', '') for x in objects}))
    selected = rng.choice([x for x in objects if x.findtext('name') == name])
    if kind == 'missing':
        root.remove(selected)
    elif kind == 'spurious':
        root.append(selected)
    elif kind == 'wrong class':
        selected.findall('name')[0].text = rng.choice(sorted({'RBC', 'WBC', 'Platelets'} - {name}))
    else:  # shift the box to an IoU of about 0.5
        for axis in 'xy':
            elements = [selected.findall(f'bndbox/{axis}{bound}')[0] for bound in ('min', 'max')]
            low, high = (int(element.text or '') for element in elements)
            shift = rng.choice([-0.18, 0.18]) * (high - low)
            elements[0].text, elements[1].text = (
                str(max(round(x + shift), 1)) for x in (low, high)
            )
    ElementTree.ElementTree(root).write(path)


def inject_errors(source: Path, copy: Path, seed: int) -> None:
    shutil.copytree(source, copy, copy_function=shutil.copyfile)
    corrupt_labels = _corrupt_mask
    paths = sorted(copy.glob('annotations/train/*.png'))
    if not paths:
        corrupt_labels = _corrupt_boxes
        names = (copy / 'VOC2007/ImageSets/Main/train.txt').read_text().split()
        paths = [copy / f'VOC2007/Annotations/{name}.xml' for name in names]
    rng = random.Random(seed)
    rng.shuffle(paths)
    injected = {}
    pending_kinds = list(KINDS) * round(ERROR_FRACTION * len(paths))
    while pending_kinds:
        try:
            corrupt_labels(path := paths.pop(), paths[0], pending_kinds[-1], rng)
            injected[path.stem] = pending_kinds.pop()
        except IndexError:  # this image has no candidate for that kind of error
            rng.shuffle(paths)
    (copy / 'planted.json').write_text(json.dumps(injected))


def _compute_cleanlab_scores(config: str, checkpoint: str, copy: Path) -> dict[str, float]:
    """cleanlab's label quality from the same predictions, negated so that errors score high."""
    from cleanlab.object_detection.rank import get_label_quality_scores as score_boxes
    from cleanlab.segmentation.rank import get_label_quality_scores as score_pixels

    from mmloss_ext.monitor import inference
    from mmloss_ext.runs.launch import load_config

    cfg = load_config(config, {'data_root': str(copy)})
    model = inference.build_model(cfg, checkpoint)
    dataset = inference.build_dataset(cfg, 'train', as_evaluated=True)
    names, qualities, box_labels, box_predictions = [], [], [], []
    for index in range(len(dataset)):
        sample = inference.predict_item(model, dataset[index])
        names.append(Path(sample.img_path).stem)
        if 'seg_logits' in sample:
            valid = sample.gt_sem_seg.data[0] != 255
            labels = sample.gt_sem_seg.data[:, None, valid].numpy()
            probabilities = sample.seg_logits.data.softmax(0)[None, :, None, valid].numpy()
            qualities.append(score_pixels(labels, probabilities, verbose=False)[0][0])
        else:
            gt, pred = sample.gt_instances.numpy(), sample.pred_instances.numpy()
            by_class = np.empty(3, object)
            for label in range(3):
                by_class[label] = np.c_[pred.bboxes, pred.scores][pred.labels == label]
            box_labels.append({'bboxes': gt.bboxes, 'labels': gt.labels})
            box_predictions.append(by_class)
    if box_labels:
        qualities = score_boxes(box_labels, box_predictions, verbose=False)
    return {name: -quality for name, quality in zip(names, qualities, strict=True)}


def compute_metrics(scores: dict[str, float], injected: dict[str, str]) -> list[float]:
    """Each kind's AUROC against the unchanged images, and the average precision of all kinds."""
    from sklearn.metrics import average_precision_score, roc_auc_score

    values = np.array(list(scores.values()))
    kinds = np.array([injected.get(name, '') for name in scores])
    masks = (np.isin(kinds, ['', kind]) for kind in KINDS)
    aurocs = [roc_auc_score(kinds[mask] != '', values[mask]) for mask in masks]
    return [*aurocs, average_precision_score(kinds != '', values)]


def print_metrics(copy: Path, config: str, checkpoint: str, audit: Path) -> None:
    injected = json.loads((copy / 'planted.json').read_bytes())
    images = json.loads(audit.read_bytes())['images']
    audit_scores = {Path(image['path']).stem: image['score'] for image in images}
    cleanlab_scores = _compute_cleanlab_scores(config, checkpoint, copy)
    print('| | ' + ' | '.join([*KINDS, 'average precision']) + ' |')
    for name, scores in ('audit', audit_scores), ('cleanlab', cleanlab_scores):
        cells = ' | '.join(f'{value:.2f}' for value in compute_metrics(scores, injected))
        print(f'| {name} | {cells} |')


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for command_name, function in ('plant', inject_errors), ('score', print_metrics):
        command = commands.add_parser(command_name)
        command.set_defaults(function=function)
        for argument, argument_type in list(function.__annotations__.items())[:-1]:
            command.add_argument(argument, type=argument_type)
    arguments = vars(parser.parse_args())
    arguments.pop('function')(**arguments)
