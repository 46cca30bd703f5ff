"""Lays sequences out for forward passes: packed end to end in a row, or padded in a row each.

Positions begin at 0 for each sequence of a packed row, and Transformers then keeps attention inside
the sequences. So the two layouts give the same loss.
"""

import inspect
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from shoal.data.batches import to_device
from shoal.data.order import balance
from shoal.hf.models import IGNORED_LABEL, find_pretrained
from shoal.recipes.datasets import probes
from shoal.recipes.datasets.encoder import Tokens, count_targets, token_ids

_ROW_TOKENS = 2048  # A row's mask takes its length squared.


class Batch(NamedTuple):
    inputs: dict[str, Any]
    labels: Tensor  # On the CPU.
    order: list[int]  # The sequences, as they lie in it.


def find_abilities(model: Any, device: torch.device, packs: bool) -> dict[str, bool]:
    """With `packs`, it tries whether the model can."""
    # Chunks of attention are counted from the start of the row.
    packs &= not getattr(model.config.get_text_config(), "attention_chunk_size", 0)
    packs &= "position_ids" in _list_arguments(model)
    packs = packs and probes.keeps_packed_sequences_apart(model, device)
    shifts = probes.shifts_labels(model, device)
    may_pad = packs or probes.ignores_padding(model, device)
    return {"packs": packs, "shifts labels": shifts, "may pad": may_pad}


def _list_arguments(model: Any) -> Collection[str]:
    return inspect.signature((find_pretrained(model) or ("", model))[1].forward).parameters.keys()


class Packer:
    def __init__(
        self,
        model: Any,
        device: torch.device,
        abilities: Mapping[str, bool],
        is_split: bool,
        is_pipelined: bool = False,
    ) -> None:
        """`abilities` are from `find_abilities`, and `is_split` is for model parallelism."""
        self._model, self._device, self._is_split = model, device, is_split
        config = model.config.get_text_config()
        most = getattr(config, "max_position_embeddings", None) or 0
        self._width = min(most, _ROW_TOKENS) if most > 0 else _ROW_TOKENS
        self._arguments, self._abilities = _list_arguments(model), abilities
        self._is_pipelined = is_pipelined

    @property
    def packs(self) -> bool:
        return self._abilities["packs"]

    @property
    def _least_share(self) -> float:
        """The shortest row that is padded to a length, as a share of that.

        A pipeline is at its best with one call of the model.
        """
        return 1 if not self._abilities["may pad"] else 0 if self._is_pipelined else 0.25

    def mean_loss(self, sequences: Sequence[Tokens]) -> Tensor:
        """The model's own loss, as a mean over all trained tokens."""
        if not self._abilities["shifts labels"]:
            return cross_entropy(
                self.logits(sequences).float(), targets_of(sequences, self._device)
            )
        losses, counts = [], []
        for batch in self.lay_out(sequences):
            labels = to_device(batch.labels, self._device)
            losses.append(self._model(**batch.inputs, labels=labels).loss)
            counts.append(sum(count_targets(sequences[index]) for index in batch.order))
        if len(losses) == 1:
            return losses[0]  # type: ignore[no-any-return]
        shares = (loss * (count / sum(counts)) for loss, count in zip(losses, counts, strict=True))
        return torch.stack(list(shares)).sum()

    def logits(self, sequences: Sequence[Tokens]) -> Tensor:
        """A row for each trained token, in order, with the logits that predict it."""
        parts, order = [], []
        for batch in self.lay_out(sequences):
            predicts = batch.labels[:, 1:] != IGNORED_LABEL
            columns = predicts.any(0).nonzero()[:, 0]
            on_device = to_device(columns, self._device)
            if "logits_to_keep" in self._arguments:
                logits = self._model(**batch.inputs, logits_to_keep=on_device).logits
            else:
                logits = self._model(**batch.inputs).logits[:, on_device]
            parts.append(
                self._take(logits.flatten(0, 1), predicts[:, columns].flatten().nonzero()[:, 0])
            )
            order += batch.order
        counts = torch.tensor([count_targets(sequences[index]) for index in order])
        places = torch.tensor(order).repeat_interleave(counts).argsort(stable=True)
        return self._take(parts[0] if len(parts) == 1 else torch.cat(parts), places)

    def lay_out(self, sequences: Sequence[Tokens]) -> Iterator[Batch]:
        """Mostly one batch. Rows of very different lengths go apart, so that little is padding."""
        lengths = list(map(len, sequences))
        rows = _deal(lengths, self._width) if self.packs else [[n] for n in range(len(lengths))]
        sizes = [sum(lengths[index] for index in row) for row in rows]
        waiting = list(range(len(rows)))
        while waiting:
            longest = max(sizes[number] for number in waiting)
            least = self._least_share * longest
            together = [rows[number] for number in waiting if sizes[number] >= least]
            waiting = [number for number in waiting if sizes[number] < least]
            yield self._make_batch(sequences, together, longest)

    def _make_batch(self, sequences: Sequence[Tokens], rows: list[list[int]], width: int) -> Batch:
        """Pads on the right, where a causal model never looks."""
        tokens = np.full((len(rows), width), ~0)
        positions = np.zeros_like(tokens)
        for number, row in enumerate(rows):
            start = 0
            for sequence in (sequences[index] for index in row):
                stop = start + len(sequence)
                tokens[number, start:stop] = sequence
                tokens[number, start] = ~token_ids(sequence[:1])[0]  # Nothing predicts it.
                positions[number, start:stop] = np.arange(len(sequence))
                start = stop
            positions[number, start:] = np.arange(width - start)
        labels = torch.from_numpy(np.where(tokens < 0, IGNORED_LABEL, tokens))
        inputs: dict[str, Any] = {"input_ids": torch.from_numpy(token_ids(tokens))}
        if any(len(row) > 1 for row in rows):
            inputs["position_ids"] = torch.from_numpy(positions)
        elif not self._is_split:
            # A mask lets fused blocks leave out what follows a row's last label. Transformers
            # makes it a matrix for each row, which only pays if much is left out.
            is_needed = (labels != IGNORED_LABEL).flip(1).cummax(1).values.flip(1)
            if is_needed.float().mean() < 0.95:
                inputs["attention_mask"] = is_needed.long()
        inputs = to_device(inputs, self._device) | {"use_cache": False}
        return Batch(inputs, labels, list(itertools.chain(*rows)))

    def _take(self, logits: Tensor, rows: Tensor) -> Tensor:
        if rows.equal(torch.arange(len(logits))):
            return logits
        return logits.index_select(0, to_device(rows, self._device))


def targets_of(sequences: Sequence[Tokens], device: torch.device) -> Tensor:
    """The tokens that the rows of `Packer.logits` predict."""
    tokens = np.concatenate([each[1:] for each in sequences])
    targets: Tensor = to_device(torch.from_numpy(tokens[tokens >= 0]).long(), device)
    return targets


def _deal(lengths: list[int], width: int) -> list[list[int]]:
    """The fewest rows of about equal length in which no two sequences exceed `width` together."""
    rows = [[index] for index, length in enumerate(lengths) if length >= width]
    short = [index for index, length in enumerate(lengths) if length < width]
    total = sum(lengths[index] for index in short)
    for count in range(-(-total // width), len(short) + 1) if short else ():
        dealt = balance([lengths[index] for index in short], [len(short)] * count)
        shared = [[short[number] for number in row] for row in dealt if row]
        if all(sum(lengths[index] for index in row) <= width for row in shared):
            return rows + shared
    return rows
