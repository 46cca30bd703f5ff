"""Lightning's Trainer and Fabric with the strategy "shoal", against the strategy "ddp"."""

import os

import pytest
import torch
from torch.utils.data import DataLoader

from tests.support import loops, toys
from tests.support.trainers import run

pytestmark = pytest.mark.slow
OPTIONS = {"accelerator": "cpu", "devices": 2}


def import_lightning():
    os.environ.update(TORCHELASTIC_RUN_ID="test", GROUP_RANK="0")  # As under torchrun.
    import lightning

    import shoal.compat.lightning  # noqa: F401

    return lightning


def fit(strategy, folder, resume=None):
    lightning = import_lightning()

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.norms = toys.Net(), []

        def training_step(self, batch):
            return self.net(batch)

        def validation_step(self, batch):
            self.log("held_out", self.net(batch), sync_dist=True)

        def on_before_optimizer_step(self, optimizer):
            self.norms.append(lightning.pytorch.utilities.grad_norm(self, 2)["grad_2.0_norm_total"])
            self.is_sharded = type(optimizer.state).__module__.startswith("shoal")

        def configure_optimizers(self):
            optimizer = toys.adamw(self)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    torch.manual_seed(0)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    steps = {"max_epochs": 2, "accumulate_grad_batches": 2, "gradient_clip_val": 0.1}
    trainer = lightning.Trainer(strategy=strategy, callbacks=saver, **OPTIONS | quiet | steps)
    data = (DataLoader(toys.sentences(count), 2) for count in (20, 4))
    trainer.fit(module := Module(), *data, ckpt_path=resume)
    assert module.is_sharded == (strategy == "shoal")
    held_out = trainer.callback_metrics["held_out"]
    return module.norms[-3:], held_out, loops.through_a_file(module.state_dict())


def test_a_trainer_fits_and_each_strategy_resumes_the_others_checkpoint(tmp_path):
    def both(rank):
        ours = fit("shoal", tmp_path / "shoal")
        expected = fit("ddp", tmp_path / "ddp")
        others = [
            fit(strategy, tmp_path / "resumed", tmp_path / source / "epoch=0.ckpt")
            for strategy, source in [("shoal", "ddp"), ("ddp", "shoal")]
        ]
        for actual in (ours, *others):
            torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)

    run(both, 2, limit=120)


def test_fabric_trains_saves_and_loads(tmp_path):
    def train(strategy, steps, load=False):
        fabric = import_lightning().Fabric(strategy=strategy, **OPTIONS)
        fabric.launch()
        torch.manual_seed(0)
        model, optimizer = fabric.setup(net := toys.Net(), toys.adamw(net))
        state = {"model": model, "optimizer": optimizer}
        if load:
            fabric.load(tmp_path / "shoal.ckpt", state)
        for step in steps:
            for part in range(2):
                with fabric.no_backward_sync(model, enabled=part == 0):
                    seed = 100 * step + 10 * part + fabric.global_rank
                    fabric.backward(model(toys.sentences(2, seed=seed)))
            fabric.clip_gradients(model, optimizer, max_norm=0.1)
            optimizer.step()
            optimizer.zero_grad()
            if step == 1:
                fabric.save(tmp_path / f"{strategy}.ckpt", state)
        return loops.through_a_file(net.state_dict())

    def both(rank):
        ours, expected = (train(strategy, range(4)) for strategy in ("shoal", "ddp"))
        for actual in (ours, train("shoal", range(2, 4), load=True)):
            torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)

    run(both, 2, limit=120)
