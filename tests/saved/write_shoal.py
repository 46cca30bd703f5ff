"""Writes a checkpoint in the current format, and what a run that goes on from it must find.

Run it once for each new version, and never replace an old one:  shoal run -n 2 write_shoal.py
"""

from pathlib import Path

import torch
from safetensors.torch import save_file
from specimen import Specimen, add_what_format_2_saves, inputs, make_optimizer, make_scheduler

import shoal
from shoal.checkpoint.format.manifest import VERSION

folder = Path(__file__).parent / f"format-{VERSION}"
torch.manual_seed(0)
model = Specimen(width=23)
optimizer = make_optimizer(model)
temperature = add_what_format_2_saves(model, optimizer)
config = shoal.Config(precision="fp16")
engine = shoal.Engine(model, optimizer, config, scheduler=make_scheduler(optimizer))
assert engine.load(folder) is None
batches = engine.batches(range(20), 4, 4)
for step in range(3):
    next(batches)
    model.passes += 1
    engine.backward(temperature * model(inputs(10 * step + engine.rank)) / (16 if step else 0.01))
    assert engine.step().skipped == (step == 0)  # So that the loss scale is not the first one.
best = torch.arange(6.0).view(2, 3)
engine.save(folder, extra={"note": {1: ("a", b"b", float("inf"))}, "best": best})

expected = {f"saved/{name}": value for name, value in engine.state_dict().items()}
expected |= {"drawn": torch.rand(3), "best": best}
expected |= {"temperature": temperature.detach().clone(), "passes": model.passes}
for expected["next batch"] in next(batches):
    engine.backward(sum(p.float().sum() for p in model.parameters()) / 1024)
stats = engine.step()
expected["stats"] = torch.tensor([stats.step, stats.lr, stats.loss_scale])
expected |= {f"stepped/{name}": value for name, value in engine.state_dict().items()}
engine.close()
if engine.rank == 0:
    tensors = {name: value.contiguous().clone() for name, value in expected.items()}
    save_file(tensors, folder / "expected.safetensors")
