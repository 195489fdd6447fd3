from mmengine.hooks import Hook
from torch import save


class RankProbe(Hook):
    """Ignores all labels on rank 1, and saves each rank's final state."""

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        for sample in data_batch['data_samples'] if runner.rank == 1 else []:
            sample.gt_sem_seg.data.fill_(255)

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        head = runner.model.module.decode_head
        state = {
            'loss': outputs['loss'].item(),
            'weight': head.conv_seg.weight.detach(),
            'counts': head.loss_decode[1].running.counts,
        }
        save(state, f'{runner.work_dir}/rank{runner.rank}.pth')
