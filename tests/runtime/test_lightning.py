"""A real trainer, which compares modules by identity and calls dozens of their methods."""

import pytest
import torch
import torch_geometric.nn as pyg
from helpers import assert_close
from torch.utils.data import DataLoader

import gnnopt
from gnnopt.kernels.cpu.calls import CpuLauncher

lightning = pytest.importorskip("lightning")
torchmetrics = pytest.importorskip("torchmetrics")


class Model(lightning.LightningModule):
    def __init__(self, metrics):
        super().__init__()
        self.conv = pyg.GCNConv(4, 1)
        self.scores = torch.nn.ModuleList(torchmetrics.MeanSquaredError() for _ in range(metrics))

    def _step(self, batch, name):
        x, index, y = batch
        guess = self.conv(x, index)
        for number, score in enumerate(self.scores):
            score.update(guess, y)
            self.log(f"{name}{number}", score, batch_size=len(y), on_epoch=True)
        return (guess - y).square().mean()

    def training_step(self, batch, _):
        assert self.trainer.lightning_module is self or len(self.scores) > 1
        return self._step(batch, "train")

    def validation_step(self, batch, _):
        self.log("loss", self._step(batch, "valid"), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("metrics", [1, pytest.param(12, marks=pytest.mark.slow)])
@pytest.mark.usefixtures("launch_by_launch")
def test_a_trainer_gets_eagers_weights_and_logs(metrics, monkeypatch, tmp_path):
    batches = [(torch.randn(n, 4), torch.randint(n, (2, 60)), torch.randn(n, 1)) for n in (20, 21, 22)]
    launches, launch = [], CpuLauncher.call
    monkeypatch.setattr(CpuLauncher, "call", lambda *args: (launches.append(1), launch(*args))[1])

    def trained(wrap):
        torch.manual_seed(0)
        model, loader = wrap(Model(metrics)), DataLoader(batches, batch_size=None)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", default_root_dir=tmp_path, **quiet)
        trainer.fit(model, loader, loader)
        return [*model.parameters(), *(x for _, x in sorted(trainer.callback_metrics.items()))]

    assert_close(trained(gnnopt.compile), trained(lambda model: model))
    assert len(launches) >= 12
