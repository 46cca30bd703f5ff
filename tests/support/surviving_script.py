"""The README's loop, on a toy model that has all kinds of state. Its argument is JSON.

Each process writes its phase to a file, and dies on an order in another: see `survival.py`.
"""

import hashlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn

import shoal
from shoal.engine.survival.reconfiguration import Reconfiguration
from shoal.optim.fused import FusedWrapper

SAMPLES, BATCH, WIDTH = 64, 16, 192
DEFAULTS = {"steps": None, "config": {}, "loader": {}, "code": "", "pause": 0, "save_every": 0}
DEFAULTS |= {"deaths": []}  # Each is a phase, the steps before it, a rank, and perhaps a signal.
options = DEFAULTS | json.loads(sys.argv[1]) | json.loads(os.environ.get("OWN_OPTIONS", "{}"))
folder = Path(options["folder"])
phase_file = os.open(folder / f"{os.getpid()}.phase", os.O_WRONLY | os.O_CREAT)
code = compile(options["code"], "code", "exec")


def enter(name, **variables):
    """The alarm's default action ends the process at whatever instruction it has reached."""
    os.pwrite(phase_file, name.encode().ljust(16), 0)
    order = folder / f"{os.getpid()}.order"
    if order.exists() and (words := order.read_text().split())[:1] == [name]:
        order.unlink()
        signal.setitimer(signal.ITIMER_REAL, float(words[1]))
    for number, (phase, step, rank, *how) in enumerate(options["deaths"]):
        if phase == name and (engine.step_count, engine.rank) == (step, rank):
            die(f"death {number}", *how)
    exec(code, globals(), {"phase": name, **variables})


def entering(name, function):
    def run(*arguments):
        enter(name)
        return function(*arguments)

    return run


def once(name="once"):
    """True for the first process that asks."""
    try:
        (folder / name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def note(name, *values):
    with open(folder / name, "a") as file:
        file.write(f"{json.dumps(values)}\n")


def noted(name):
    return list(map(json.loads, (folder / name).read_text().split("\n")[:-1]))


def die(name="once", number=signal.SIGKILL):
    if once(name):
        os.kill(os.getpid(), number)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.norm = (
            nn.BatchNorm1d(WIDTH) if options.get("batch_norm", True) else nn.LayerNorm(WIDTH)
        )
        self.dropout = nn.Dropout(options.get("dropout", 0.1))

    def forward(self, x):
        return x + self.dropout(self.down(self.up(self.norm(x)).tanh()))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(options.get("blocks", 2)))
        self.uses = nn.Parameter(torch.zeros(SAMPLES))  # SGD counts each sample's in it.

    def forward(self, x, index):
        for number, block in enumerate(self.blocks):
            x = block(x)
            enter("forward", block=number, index=index)
        uses = self.uses[index].float()
        return x.float().square().mean() + (uses - uses.detach()).mean()


FusedWrapper.run = entering("update", FusedWrapper.run)
Reconfiguration.run = entering("recovery", Reconfiguration.run)

if options.get("is_simulated"):
    from tests.support import accelerator

    accelerator.install(lenient=True)
torch.set_num_threads(1)
torch.manual_seed(options.get("seed", 0))
dataset = [{"x": x, "index": at} for at, x in enumerate(torch.randn(SAMPLES, WIDTH))]
model = Net()
optimizer = eval(options.get("optimizer", "torch.optim.AdamW"))(model.blocks.parameters(), lr=1e-3)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step / 50))
counter = torch.optim.SGD([model.uses], lr=BATCH)
if "offload" in (settings := {"timeout": 60} | options["config"]):
    settings["offload"] = shoal.Offload(**settings["offload"])
config = shoal.Config(**settings)
enter("start")
engine = shoal.Engine(model, [optimizer, counter], config, scheduler=scheduler)
engine.load(folder / "run")
enter("loaded")
for micro_batches in engine.batches(dataset, BATCH, 2, epochs=None, **options["loader"]):
    enter("edge")
    if config.pipeline_parallel > 1:
        engine.forward_backward(micro_batches, lambda batch: model(**batch))
    else:
        for batch in micro_batches:
            loss = model(**batch)
            enter("backward")
            engine.backward(loss)
    enter("committed")
    stats = engine.step()
    enter("stepped")
    if engine.rank == 0:
        note("steps", stats.step, engine.world_size, stats.loss, stats.grad_norm)
    if options["save_every"] and not stats.step % options["save_every"]:
        enter("save")
        engine.save(folder / "run", keep=2, wait=options.get("wait", True))
        enter("saved")
    time.sleep(options["pause"])
    if engine.all_reduce(int(stats.step == options["steps"] or (folder / "stop").exists()), "max"):
        break
weights = engine.state_dict()
engine.save(folder / "run", keep=2)
enter("end")
if engine.rank == 0:
    digest = hashlib.md5(
        b"".join(each.float().numpy().tobytes() for each in weights.values())
    ).hexdigest()
    uses = (-weights["uses"]).tolist()
    result = {
        "steps": engine.step_count,
        "ranks": engine.world_size,
        "digest": digest,
        "uses": uses,
    }
    (folder / "result").write_text(json.dumps(result))
