"""One attempt to go on in a view. It ends in new shards, in a handover, or in this rank's exit."""

import signal
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch

from shoal.comm.control import bootstrap
from shoal.comm.control.channel import Channel
from shoal.engine.survival import transfer
from shoal.engine.survival.mirrors import Mirror
from shoal.engine.survival.rescue import rescue
from shoal.engine.survival.transfer import Offer
from shoal.errors import CheckpointError, ConfigError
from shoal.system.membership import MOST_LOSSES, View, describe_suspect

if TYPE_CHECKING:
    from shoal.engine.survival.engine import SurvivingEngine
    from shoal.engine.survival.survivor import Survivor

CALL = "a change of the job's ranks"


class Obstacle(NamedTuple):
    """Why the ranks that are left cannot go on."""

    reason: str
    may_save: bool  # Whether their state is still that of the last step.


class Reconfiguration:
    def __init__(self, survivor: "Survivor", view: View) -> None:
        """All members of the view call it, once they have taken their engines apart."""
        self._survivor, self._view, self._engines = survivor, view, survivor.engines
        self._membership = survivor.membership
        self.is_handover = view.size < len(view.members)
        bootstrap.dissolve()
        self._membership.enter_view()
        timeout = max(engine._config.timeout for engine in self._engines)
        self._channel = Channel(bootstrap.join(timeout), timeout)

    def run(self) -> bool:
        """Returns whether the engines are whole again. If not, another view must follow."""
        survivor, channel = self._survivor, self._channel
        with channel.collective(CALL):
            offers = self._agree()
            if self.is_handover:
                for engine, theirs in zip(self._engines, offers, strict=True):
                    self._hand_over(engine, theirs)
        if self.is_handover:
            return False
        try:
            for engine, theirs in zip(self._engines, offers, strict=True):
                engine._rebuild(channel.control, theirs)
        except (ConfigError, MemoryError, torch.OutOfMemoryError) as error:
            survivor.obstacle = Obstacle(f"the model cannot be sharded anew. {error}", True)
            return False
        survivor.note_state()
        self._membership.calls = self._calls
        with channel.collective(CALL):
            channel.barrier()
            for engine, theirs in zip(self._engines, offers, strict=True):
                self._replace_lost_save(engine, theirs)
            channel.barrier()
        for engine in self._engines:
            engine._remains = None
        return True

    def _agree(self) -> list[list[Offer]]:
        """For each engine, the holdings that it will be made of. It exits if there is no way on."""
        survivor, channel, view = self._survivor, self._channel, self._view
        if self._membership.is_dissolved:  # That may have come too early to abort this group.
            channel.control.abort(ConfigError("its view was dissolved"))
        for engine in self._engines if channel.rank == 0 else ():
            engine._finish_update()
        ours = {
            "holdings": [engine._describe_holdings() for engine in self._engines],
            "obstacle": survivor.obstacle,
            "calls": self._membership.calls,
            "is_newcomer": survivor.is_newcomer,
            "is_untried": survivor.is_untried,
            "is_leaving": self._membership.is_leaving,
        }
        reports = channel.all_gather(ours)
        self._calls = reports[0]["calls"]
        if any(report["calls"] < 0 for report in reports):
            shared = channel.broadcast(channel.rank == 0 and transfer.pack(survivor.shared))
            for name, state in transfer.unpack(shared).items() if ours["calls"] == -1 else ():
                survivor.shared.setdefault(name, {}).update(state)
        survivor.newcomers = {rank for rank, each in enumerate(reports) if each["is_newcomer"]}
        survivor.untried = {rank for rank, each in enumerate(reports) if each["is_untried"]}
        by_engine = zip(*(report["holdings"] for report in reports), strict=True)
        offers = list(map(_choose_offers, by_engine))
        obstacles = [Obstacle(*each["obstacle"]) for each in reports if each["obstacle"]]
        if not all(offers):
            obstacles.insert(0, Obstacle("a shard was lost together with its copy", False))
        may_save = all(obstacle.may_save for obstacle in obstacles)
        for place, losses in view.suspects.items():
            if losses >= MOST_LOSSES:
                self._exit(
                    stop=[1, f"{describe_suspect(place, losses)} {self._save(offers, may_save)}"]
                )
        if all(report["is_leaving"] for report in reports):
            self._exit(stop=[128 + signal.SIGTERM, self._save(offers, may_save)])
        if not view.size:
            obstacles.append(Obstacle("too few are left for one copy of the split model", True))
        if obstacles:
            reason = min(obstacles, key=lambda each: each.may_save).reason.rstrip(".")
            saved = self._save(offers, may_save)
            text = f"The ranks that are left cannot go on, as {reason}. {saved}"
            self._exit(restart=" ".join([*survivor.changes, text]))
        return offers

    def _hand_over(self, engine: "SurvivingEngine", offers: Sequence[Offer]) -> None:
        """Ranks that stay copy what only those have that leave."""
        channel, size = self._channel, self._view.size
        keepers = sorted({offer.holder for offer in offers if offer.holder < size}) or [0]
        safe = {offer.description["rank"] for offer in offers if offer.holder < size}
        moved = [offer for offer in _once_each(offers) if offer.description["rank"] not in safe]
        remains = engine._remains
        with transfer.serving(channel, remains.holdings if remains else []):
            for at, offer in enumerate(moved):
                if remains and keepers[at % len(keepers)] == channel.rank:
                    indices = remains.run["final"]["indices"] if remains.run["final"] else []
                    copy = Mirror(remains.state, channel, offer, indices).as_holding(indices)
                    remains.add(offer.description["generation"], [copy])
        if engine is self._engines[-1] and channel.rank >= size:
            if refusal := self._survivor.refusal:
                self._exit(refused=f"A rank of {socket.gethostname()} is turned away. {refusal}")
            self._exit(left=True)

    def _save(self, offers: Sequence[Sequence[Offer]], may_save: bool) -> str:
        """Returns what has become of the run, in a sentence."""
        if not may_save:
            return "What it has learnt since its last checkpoint is lost."
        self._survivor.before_rescue()
        results = [
            self._rescue(engine, theirs)
            for engine, theirs in zip(self._engines, offers, strict=True)
            if engine._trains
        ]
        return " ".join(results)

    def _rescue(self, engine: "SurvivingEngine", offers: Sequence[Offer]) -> str:
        channel, remains, destination = self._channel, engine._remains, engine._destination
        if not (root := channel.broadcast(destination.find())):
            return "Nothing is saved, as the script has not called save() or load()."
        own = [offer.position for offer in _once_each(offers) if offer.holder == channel.rank]
        step = channel.broadcast(remains and remains.run["steps"])
        try:
            if remains:
                engine._undo_commit()
            holdings = [remains.holdings[at] for at in own] if remains else []
            rescue(
                remains.state if remains else None,
                channel,
                holdings,
                step,
                Path(root),
                destination.extra,
            )
        except CheckpointError as error:
            return f"Step {step} could not be saved. {error}"
        return destination.describe(step)

    def _replace_lost_save(self, engine: "SurvivingEngine", offers: Sequence[Offer]) -> None:
        """For one in the background, which the lost rank has not finished."""
        staging = engine._remains and engine._remains.staging
        if staging and self._channel.rank == 0:
            staging.discard()  # So that no rank beyond a partition commits it later.
        if self._channel.broadcast(bool(staging and not staging.is_committed())):
            engine._has_lost_save = True

    def _exit(self, **message: Any) -> NoReturn:
        with self._survivor.tolerating():
            self._channel.barrier() if "left" not in message and "refused" not in message else None
        self._membership.exit(**message)


def _choose_offers(by_rank: Sequence[Sequence[dict[str, Any]]]) -> list[Offer]:
    """Those of the latest sharding that is complete. All shardings have the same values."""
    offers = [Offer(r, at, each) for r, own in enumerate(by_rank) for at, each in enumerate(own)]
    for generation in sorted({each.description["generation"] for each in offers}, reverse=True):
        chosen = [each for each in offers if each.description["generation"] == generation]
        if len(_once_each(chosen)) == chosen[0].description["ranks"]:
            return chosen
    return []


def _once_each(offers: Sequence[Offer]) -> list[Offer]:
    """Each holding, from the most senior rank that has it."""
    return list({offer.description["rank"]: offer for offer in reversed(offers)}.values())
