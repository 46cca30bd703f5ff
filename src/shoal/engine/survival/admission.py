"""Rank 0 admits a rank that has the job's model, settings and data, and is as far in the script.

One that is behind skips its calls of `batches`, until their epochs and their place are the job's.
"""

import socket
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from shoal._utils.logs import log
from shoal.data.call_site import Location
from shoal.job import job
from shoal.optim.optimizers import repr_digest

if TYPE_CHECKING:
    from shoal.engine.survival.batches import SurvivingPlan
    from shoal.engine.survival.engine import SurvivingEngine


class Place(NamedTuple):
    """Of a call of `batches` in the script."""

    location: Location  # With the values of the loops' variables, and of any `epoch`.
    variables: Location  # Only those of the loops.


@dataclass
class _Heard:
    """On a rank that joins, where the job last was."""

    epoch: int = 0
    location: Location | None = None
    skips: int = 0  # The job has made no more calls than so many.


def find_place(plan: "SurvivingPlan") -> Place:
    inspector = plan.position.inspector
    return Place([*plan.site, *inspector.loop_values()], inspector.loop_values(others=()))


def ask_to_join(plan: "SurvivingPlan", first: int, last: float) -> int:
    """For a call with these epochs. Returns 0 once it is admitted, or else the job's epoch."""
    membership, heard, location = plan.engine._survivor.membership, job.state(_Heard), plan.place[0]
    if last >= heard.epoch and heard.location in (None, location):
        request = {"epochs": [first, last], "location": location, "identity": _identify(plan)}
        if not (answer := membership.request(request)):
            return 0
        if answer["refusal"]:
            _leave(plan, answer["refusal"])
        heard.epoch, heard.location, heard.skips = answer["job"]
    heard.skips -= 1
    if heard.skips < 0:
        _leave(plan, f"Its script never reaches the job's call of batches(), {heard.location}.")
    return heard.epoch


def _identify(plan: "SurvivingPlan") -> dict[str, str]:
    """What a rank that joins must have in common with the job."""
    loader, engines = plan.loader, plan.engine._survivor.engines
    facts = {"the number of engines": f"{len(engines)} of {plan.engine._survivor.made} so far"}
    for number, engine in enumerate(engines, 1):
        suffix = f" of engine {number}" * (len(engines) > 1)
        facts |= {name + suffix: fact for name, fact in _identify_engine(engine).items()}
    digest = plan.position.fingerprint(loader)
    sizes = f"{loader.batch_size} in micro-batches of {loader.micro_batch_size}"
    return facts | {
        "the data": loader.source + f", with the digest {digest}" * bool(digest),
        "the data's batch": sizes + ", dropping the last" * loader.drop_last,
        "the data's use of workers": str(not loader.is_lazy),
    }


def answer_requests(plan: "SurvivingPlan") -> list[str]:
    """On rank 0, between steps. Returns the names of the ranks that are admitted."""
    survivor, epoch = plan.engine._survivor, plan.position.state.epochs
    membership = survivor.membership
    if not (requests := membership.requests):
        return []
    ours, answers, admitted = _identify(plan), {}, []
    here = [epoch, plan.place.location, plan.position.state.batches]
    for name, request in requests.items():
        is_behind = request["epochs"][1] < epoch or request["location"] != plan.place.location
        refusal = _find_refusal(plan, ours, request, is_behind)
        if refusal or is_behind:
            answers[name] = {"request": request["number"], "job": here, "refusal": refusal}
        elif not membership.view or name not in membership.view.members:
            admitted.append(name)
        if refusal and name not in survivor.refused:
            survivor.refused.add(name)
            log.warning(f"A rank of {request['host']} is turned away. {refusal}")
    membership.send(answers=answers)
    return admitted[: len(admitted) - len(admitted) % survivor.replica_size]


def _find_refusal(
    plan: "SurvivingPlan", ours: dict[str, str], request: dict[str, Any], is_behind: bool
) -> str:
    theirs, first, epoch = request["identity"], request["epochs"][0], plan.position.state.epochs
    changing = ("the data", "the optimizer") if is_behind else ()  # From one call to the next.
    for key in ours | theirs:
        if ours.get(key) != theirs.get(key) and not key.startswith(changing):
            its, jobs = theirs.get(key), ours.get(key)
            return f"It differs in {key}, which is {its}, and the job's is {jobs}."
    if first > epoch:
        return f"Its script is in epoch {first}, and the job in {epoch}."
    if find_place(plan).variables != plan.place.variables:
        return (
            "The script counts its steps in a `for` loop, which would begin again on that rank. "
            "Loop over engine.batches(), or `while engine.step_count < steps`."
        )
    return ""


def _leave(plan: "SurvivingPlan", refusal: str) -> NoReturn:
    text = f"A rank of {socket.gethostname()} is turned away. {refusal}"
    plan.engine._survivor.membership.exit(refused=text)


def _identify_engine(engine: "SurvivingEngine") -> dict[str, str]:
    settings = {f"Config.{name}": str(value) for name, value in vars(engine._config).items()}
    del settings["Config.timeout"], settings["Config.device"]
    shapes = [(spec.names, spec.shape, spec.dtype, spec.role) for spec in engine._specs]
    shapes += [(name, each.dtype) for name, each in engine._module.named_buffers()]  # type: ignore[misc]
    places = {id(parameter): at for at, parameter in enumerate(engine._own_parameters)}
    groups = [
        ([(places[id(p)], p.requires_grad) for p in group["params"]], engine._initial.of(group))
        for group in engine._optimizers.groups
    ]
    kinds = [type(each.optimizer).__name__ for each in engine._optimizers.wrappers]
    kinds += [type(each).__name__ for each in engine._optimizers.schedulers]
    size = sum(spec.size for spec in engine._specs)
    return settings | {
        "the device": engine.device.type,
        "the model": f"one of {size:,} parameters, with the digest {repr_digest(shapes)}",
        "the optimizer": f"{' with '.join(kinds)}, with the digest {repr_digest(groups)}",
    }
