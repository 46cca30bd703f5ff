"""Rank 0 decides whether a rank that asks to join has the same model, settings and data."""

from typing import TYPE_CHECKING

from shoal._utils.logs import log
from shoal.optim.optimizers import repr_digest

if TYPE_CHECKING:
    from shoal.engine.survival.batches import SurvivingPlan
    from shoal.engine.survival.engine import SurvivingEngine


def identify(plan: "SurvivingPlan") -> dict[str, str]:
    """What a rank that joins must have in common with the job."""
    loader, engines = plan.loader, plan.engine._survivor.engines
    facts = {"the number of engines": str(len(engines))}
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
    ours, answers, admitted = identify(plan), {}, []
    for name, request in requests.items():
        (first, last), theirs = request["epochs"], request["identity"]
        is_behind = last < epoch  # It is in an earlier call of `batches`, perhaps on other data.
        keys = (k for k in ours | theirs if not (is_behind and k.startswith("the data")))
        refusal = ""
        if key := next((key for key in keys if ours.get(key) != theirs.get(key)), None):
            refusal = f"It differs in {key}, which is {theirs.get(key)}, and the job's is "
            refusal += f"{ours.get(key)}."
        elif first > epoch:
            refusal = f"Its script is in epoch {first}, and the job in {epoch}."
        if refusal or is_behind:
            answers[name] = {"epochs": request["epochs"], "epoch": epoch, "refusal": refusal}
        elif not membership.view or name not in membership.view.members:
            admitted.append(name)
        if refusal and name not in survivor.refused:
            survivor.refused.add(name)
            log.warning(f"A rank of {request['host']} is turned away. {refusal}")
    membership.send(answers=answers)
    return admitted[: len(admitted) - len(admitted) % survivor.replica_size]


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
