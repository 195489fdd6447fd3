"""Continues the order of the training samples on a resume, without loading earlier batches."""

import copy
from collections.abc import Iterator
from itertools import count, islice
from typing import TypedDict

import mmengine
import torch
from mmengine.dataset import InfiniteSampler
from mmengine.registry import DATA_SAMPLERS
from mmengine.runner import IterBasedTrainLoop, Runner
from mmengine.utils import digit_version
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, Sampler


class SamplerState(TypedDict):
    """The random generator of an InfiniteSampler, after `permutation_count` permutations."""

    seed: int
    size: int
    permutation_count: int
    generator: str  # hexadecimal, because a tensor would be loaded onto the GPU


def _get_sampler(loader: DataLoader) -> Sampler | None:
    batch_sampler = getattr(loader, 'batch_sampler', None)
    return getattr(batch_sampler, 'sampler', getattr(loader, 'sampler', None))


def _get_infinite_sampler(loader: DataLoader) -> InfiniteSampler | None:
    """Return the sampler if the batches are consecutive slices of an InfiniteSampler."""
    is_sliced = type(getattr(loader, 'batch_sampler', None)) is BatchSampler
    sampler = _get_sampler(loader)
    return sampler if is_sliced and type(sampler) is InfiniteSampler else None


def _rebuild_batch_sampler(runner: Runner) -> BatchSampler:
    """The loader's own is stateful, and its workers may have prefetched from it already."""
    loader, cfg = runner.train_dataloader, runner.cfg.train_dataloader
    seed = getattr(_get_sampler(loader), 'seed', runner.seed)
    arguments = {'dataset': loader.dataset, 'seed': seed}
    sampler = DATA_SAMPLERS.build(copy.deepcopy(cfg['sampler']), default_args=arguments)
    if cfg.get('batch_sampler') is None:
        return BatchSampler(sampler, loader.batch_size, loader.drop_last)
    arguments = {'sampler': sampler, 'batch_size': cfg['batch_size']}
    return DATA_SAMPLERS.build(copy.deepcopy(cfg['batch_sampler']), default_args=arguments)


def _iter_batches_from(batch_sampler: BatchSampler, start: int) -> Iterator[list[int]]:
    """Yield index batches from batch `start` on. A finite sampler restarts with the next epoch."""
    epoch_length = 0
    for epoch_length, batch in enumerate(batch_sampler, 1):
        if epoch_length > start:
            yield batch
    if not epoch_length:
        raise ValueError('train_dataloader yields no batch.')
    first_epoch, offset = divmod(max(start, epoch_length), epoch_length)
    for epoch in count(first_epoch):
        if set_epoch := getattr(getattr(batch_sampler, 'sampler', None), 'set_epoch', None):
            set_epoch(epoch)
        yield from islice(batch_sampler, offset, None)
        offset = 0


class _ResumedIterator:
    """Replaces the loop's `dataloader_iterator`, and ignores the loop's own skipping of batches.

    mmengine 0.10.7 discards the first `discard_count` results, and OneDL's calls `skip_iter`.
    """

    def __init__(self, loader: DataLoader, discard_count: int) -> None:
        self._dataloader = loader
        self._discard_count = discard_count
        self._iterator: Iterator | None = None

    def skip_iter(self, num_iters: int) -> None:
        self._discard_count = 0

    def __iter__(self) -> '_ResumedIterator':
        return self

    def __next__(self) -> object:
        if self._discard_count:
            self._discard_count -= 1
            return None
        if self._iterator is None:
            self._iterator = iter(self._dataloader)
        return next(self._iterator)


class DataOrder:
    """Tracks the position in an InfiniteSampler, so that a checkpoint can store it.

    Other samplers are replayed by index: a finite one for at most two epochs.
    """

    def __init__(self) -> None:
        self._state: SamplerState | None = None

    def restore(self, runner: Runner, seed: int | None, state: SamplerState | None) -> None:
        """mmengine restores the checkpoint's `seed` only after it has seeded the sampler."""
        self._state = state
        sampler = _get_sampler(runner.train_dataloader)
        if seed is None or sampler is None:
            return
        if hasattr(sampler, 'seed') and sampler.seed == runner.seed:
            sampler.seed = seed

    def _advance_generator(
        self, sampler: InfiniteSampler, sample_count: int
    ) -> tuple[torch.Generator, int]:
        """Skip `sample_count` samples per rank. The offset is into the next permutation."""
        position = sample_count * sampler.world_size
        permutation_count, offset = divmod(position, sampler.size)
        generator = torch.Generator().manual_seed(sampler.seed)
        remaining_count = permutation_count
        state = self._state
        is_same_sequence = state and (state['seed'], state['size']) == (sampler.seed, sampler.size)
        if state and is_same_sequence and state['permutation_count'] <= permutation_count:
            generator.set_state(torch.ByteTensor(list(bytes.fromhex(state['generator']))))
            remaining_count -= state['permutation_count']
        for _ in range(remaining_count if sampler.shuffle else 0):
            torch.randperm(sampler.size, generator=generator)
        self._state = SamplerState(
            seed=int(sampler.seed),
            size=sampler.size,
            permutation_count=permutation_count,
            generator=bytes(generator.get_state().tolist()).hex(),
        )
        return generator, offset

    def compute_state(self, runner: Runner, step: int) -> SamplerState | None:
        loader = runner.train_dataloader
        if (sampler := _get_infinite_sampler(loader)) is None:
            return None
        self._advance_generator(sampler, step * loader.batch_sampler.batch_size)
        return self._state

    def _iter_infinite_batches(
        self, sampler: InfiniteSampler, batch_size: int, start: int
    ) -> Iterator[list[int]]:
        generator, offset = self._advance_generator(sampler, start * batch_size)

        def iter_indices() -> Iterator[int]:
            while True:
                if sampler.shuffle:
                    yield from torch.randperm(sampler.size, generator=generator).tolist()
                else:
                    yield from range(sampler.size)

        indices = islice(iter_indices(), offset + sampler.rank, None, sampler.world_size)
        return iter(BatchSampler(indices, batch_size, drop_last=False))

    def skip_trained_batches(self, runner: Runner) -> None:
        """An epoch-based loop skips nothing, and a custom loop or loader is left unchanged."""
        loop, loader = runner.train_loop, runner.train_dataloader
        if (
            type(loop).run is not IterBasedTrainLoop.run
            or digit_version(mmengine.__version__) < digit_version('0.10.4')  # skips nothing
            or getattr(loop, 'fast_forward_on_resume', False)
            or not isinstance(loader, DataLoader)
            or isinstance(loader.dataset, IterableDataset)
            or loader.batch_sampler is None
        ):
            return
        if (sampler := _get_infinite_sampler(loader)) is not None:
            batch_size = runner.train_dataloader.batch_sampler.batch_size
            batches = self._iter_infinite_batches(sampler, batch_size, runner.iter)
        else:
            batches = _iter_batches_from(_rebuild_batch_sampler(runner), runner.iter)
        loader._iterator = None  # stops the persistent workers that mmengine has started
        resumed_loader = copy.copy(loader)
        vars(resumed_loader)['batch_sampler'] = batches  # DataLoader forbids the assignment
        loop.dataloader_iterator = _ResumedIterator(resumed_loader, runner.iter)
