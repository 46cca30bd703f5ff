"""Small runs that save, and ways to look at what they saved."""

import json

import torch
import xxhash
from safetensors.torch import load_file

import shoal
from tests.support import ranks, toys


def start(model=toys.Net, optimizer=toys.adamw, seed=0, **settings):
    torch.manual_seed(seed)
    model = model()
    optimizer = optimizer(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return model, shoal.Engine(model, optimizer, shoal.Config(**settings), scheduler=scheduler)


def step(model, engine):
    """The same one on any number of ranks."""
    if engine.rank == 0:
        engine.backward(model(toys.sentences(2, seed=engine.step_count)))
    return engine.step()


def write(folder, steps=2, size=2, **options):
    """Saves after each step. Returns the weights by step, and those of one step more."""

    def train(rank):
        model, engine = start(**options)
        weights = {}
        for number in range(1, steps + 2):
            step(model, engine)
            weights[number] = engine.state_dict()
            if number <= steps:
                engine.save(folder, extra={"number": number})
        return weights

    return ranks.run(train, size)[0]


def assert_resumes(folder, weights, at, size=3, **options):
    def resume(rank):
        model, engine = start(seed=1)
        assert engine.load(folder, **options).step == engine.step_count == at
        toys.assert_same_tensors(engine.state_dict(), weights[at])
        step(model, engine)
        toys.assert_same_tensors(engine.state_dict(), weights[at + 1])

    ranks.run(resume, size)


def weights_in(folder):
    def load(rank):
        _, engine = start(seed=1)
        engine.load(folder)
        return engine.state_dict()

    return ranks.run(load, 1)[0]


def names_in(folder):
    """But for claims, which a rank that is killed leaves behind."""
    return sorted(path.name for path in folder.iterdir() if not path.name.startswith(".claim-"))


def latest(folder):
    return max(folder.glob("step-*"), key=lambda path: int(path.suffix[1:]))


def read_plainly(save):
    """Every tensor of a save, by the specification, and with none of Shoal's code."""
    manifest = json.loads((save / "manifest.json").read_text())
    files = [load_file(path) for path in sorted(save.glob("rank-*.safetensors"))]
    tensors = {}
    for key, entry in manifest["tensors"].items():
        tensors[key] = torch.empty(entry["shape"], dtype=getattr(torch, entry["dtype"]))
        for piece in entry["pieces"]:
            run = slice(piece["start"], piece["start"] + piece["count"])
            tensors[key].view(-1)[run] = files[piece["file"]][key].flatten()
    return tensors


def rewrite_manifest(save, edit):
    """With a checksum that fits, as a faulty writer would leave it."""
    manifest = json.loads((save / "manifest.json").read_text())
    edit(manifest)
    first = {key: manifest.pop(key) for key in ("format", "version", "checksum")}
    rest = json.dumps(manifest)[1:].encode()
    first["checksum"] = xxhash.xxh3_64_hexdigest(rest)
    line = json.dumps(first, separators=(",", ":"))[:-1] + ",\n"
    (save / "manifest.json").write_bytes(line.encode() + rest)


def flip_byte(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
