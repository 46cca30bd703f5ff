"""Trains a small character-level transformer on Python's help topics. It downloads nothing.

    shoal run -n 1 --threads 1 examples/characters.py
    shoal run -n 3 --threads 1 examples/characters.py --checkpoints runs/characters

With equal threads per rank, it ends with the same digest of its weights on any number of ranks.
With --checkpoints you can stop it, and go on with another number.
"""

import argparse
import hashlib
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import shoal

CONTEXT, WIDTH = 64, 96


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, text):
        """The loss of predicting each byte of `text` from those before it."""
        hidden = self.tokens(text[:, :-1]) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return cross_entropy(self.head(hidden).flatten(0, 1), text[:, 1:].flatten())


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--checkpoints", metavar="FOLDER")
    options = parser.parse_args()
    steps, folder = options.steps, options.checkpoints

    text = torch.tensor(list("".join(dict.fromkeys(topics.values())).encode()))
    samples = text.unfold(0, CONTEXT + 1, CONTEXT)
    held_out, training = samples[:100], samples[100:]

    torch.manual_seed(0)
    model = Transformer()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    engine = shoal.Engine(model, optimizer, shoal.Config(clip_norm=1.0), scheduler=scheduler)
    if folder:
        engine.load(folder)

    batches = engine.batches(training, batch_size=24, micro_batch_size=4, epochs=None)
    while engine.step_count < steps:
        for batch in next(batches):
            engine.backward(model(batch), weight=len(batch))
        stats = engine.step()
        if engine.rank == 0 and stats.step % 20 == 0:
            print(f"step {stats.step}: loss {stats.loss:.3f}")
        if folder and stats.step % 20 == 0:
            engine.save(folder, wait=False, keep=2)

    model.eval()
    with torch.no_grad():
        total = sum(model(batch).item() * len(batch) for batch in engine.eval_batches(held_out, 10))
    held_out_loss = engine.all_reduce(total) / len(held_out)
    weights = b"".join(tensor.numpy().tobytes() for tensor in engine.state_dict().values())
    if engine.rank == 0:
        print(f"held-out loss {held_out_loss:.3f}")
        print(f"digest {hashlib.sha256(weights).hexdigest()[:16]}")
    engine.close()


if __name__ == "__main__":
    main()
