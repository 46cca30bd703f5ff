"""Training loops as people write them for DDP. Each returns what it has observed."""

import contextlib
import copy
import io
import time
from collections import defaultdict
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from tests.support import toys

LOOPS = {}


@dataclass
class Run:
    """`forward` is the model or its wrapper."""

    model: nn.Module
    forward: nn.Module
    optimizer: optim.Optimizer
    device: torch.device

    def loss(self, step, part=0):
        seed = 100 * step + 10 * part + dist.get_rank()
        return self.forward(toys.sentences(2, seed=seed).to(self.device))

    def steps(self, count=3):
        """Yields between each backward call and its step."""
        for step in range(count):
            self.loss(step).backward()
            yield step
            self.optimizer.step()
            self.optimizer.zero_grad()

    def no_sync(self):
        return getattr(self.forward, "no_sync", contextlib.nullcontext)()

    def norms(self):
        return [p.grad.norm().item() for p in self.model.parameters() if p.grad is not None]


def loop(function):
    LOOPS[function.__name__] = function
    return function


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), "cpu")


@loop
def plain(run):
    return list(run.steps())


@loop
def accumulation(run):
    for step in range(3):
        run.optimizer.zero_grad()
        for part in range(3):
            with run.no_sync() if part < 2 and step != 1 else contextlib.nullcontext():
                (run.loss(step, part) / 3).backward()
        run.optimizer.step()


@loop
def clipping(run):
    seen, parameters = [], list(run.model.parameters())
    for step in run.steps(5):
        chosen = parameters[2:7] if step == 1 else parameters
        if step == 2:
            nn.utils.clip_grad_value_(parameters, 0.002, foreach=True)
        elif step == 3:
            nn.utils.clip_grad_value_(parameters[3], 0.001)
        order = "inf" if step == 4 else 2
        seen += [nn.utils.clip_grad_norm_(chosen, 0.01, order).item(), *run.norms()]
    return seen


@loop
def reading(run):
    seen = []
    for _ in run.steps():
        seen.append([p.grad.clone().cpu() for p in run.model.parameters()])
        seen.append(nn.utils.get_total_norm([p.grad for p in run.model.parameters()]).item())
    return seen


@loop
def reading_on_rank_0_alone(run):
    seen, weight = [], run.model.blocks[1].up.weight
    for step in range(3):
        run.loss(step).backward()
        seen += [weight.grad.cpu().clone(), run.norms()] if dist.get_rank() == 0 else []
        nn.utils.clip_grad_norm_(run.model.parameters(), 0.01)
        seen += [weight.grad.abs().max().item()] if dist.get_rank() == 0 else []
        run.optimizer.step()
        seen += [weight.grad.cpu().clone(), run.norms()] if dist.get_rank() == 0 else []
        run.model.zero_grad()
    return seen


@loop
def reading_late_on_rank_0_after_the_next_forward_pass(run):
    seen, loss = [], run.loss(0)
    for step in range(2):
        run.optimizer.zero_grad()
        loss.backward()
        run.optimizer.step()
        loss = run.loss(step + 1)
        if dist.get_rank() == 0:
            time.sleep(0.1)
            seen.append(run.model.blocks[1].up.weight.grad.cpu().clone())
    run.optimizer.zero_grad()
    loss.backward()
    return seen


@loop
def editing(run):
    first, second, third = run.model.blocks
    for step in run.steps():
        first.up.weight.grad[:10] = 0
        first.down.weight.grad.view(-1)[::2].mul_(3)
        second.up.bias.grad += 0.01
        second.down.weight.grad = second.down.weight.grad.sign() / 100
        third.up.weight.grad.data.div_(4)
        third.norm.weight.grad = None if step else third.norm.weight.grad
        third.norm.bias.grad.zero_()
        norm = nn.utils.clip_grad_norm_(run.model.parameters(), 0.1)
    return norm.item()


@loop
def swapping_a_gradients_data(run):
    weight = run.model.blocks[0].up.weight
    for _ in run.steps():
        old = weight.grad.data
        weight.grad.data /= 2
        weight.grad.data = weight.grad.data.sign() / 100
        norms = [old.norm().item(), weight.grad.norm().item()]
    return norms


@loop
def a_state_dict_through_torchs_checkpoints(run):
    list(run.steps(2))
    weights, state = copy.deepcopy(get_state_dict(run.model, run.optimizer))
    list(run.steps(1))
    set_state_dict(run.model, run.optimizer, model_state_dict=weights, optim_state_dict=state)
    return list(run.steps(1))


@loop
def reading_in_the_middle_of_an_accumulation(run):
    seen = []
    for step in range(2):
        for part in range(3):
            run.loss(step, part).backward()
            seen.append(nn.utils.clip_grad_norm_(run.model.parameters(), 0.05).item())
        run.optimizer.step()
        run.optimizer.zero_grad()
    return seen


@loop
def no_zero_grad(run):
    for step in range(4):
        run.loss(step).backward()
        run.optimizer.step()
        if step == 1:
            run.model.blocks[0].zero_grad()
            run.optimizer.step()


@loop
def zeros_in_place_of_none(run):
    for step in range(3):
        run.model.blocks[1].requires_grad_(step == 0 or run.forward is not run.model)
        run.optimizer.zero_grad(set_to_none=False)
        run.loss(step).backward()
        if step:
            run.model.blocks[1].zero_grad(set_to_none=False)
        run.optimizer.step()


@loop
def skipped_batches(run):
    for step in range(4):
        run.loss(step).backward()
        if step == 2:
            run.norms()
        if step not in (1, 2):
            run.optimizer.step()
        run.optimizer.zero_grad()


@loop
def gradients_set_by_hand(run):
    for step in range(2):
        for parameter in run.model.blocks[0].parameters():
            parameter.grad = torch.full_like(parameter, 0.01)
        if step:
            run.loss(step).backward()
        run.optimizer.step()
        run.optimizer.zero_grad()


@loop
def closures_and_hooks(run):
    seen = []
    run.optimizer.register_step_pre_hook(lambda *_: seen.append("before"))
    run.optimizer.register_step_post_hook(lambda *_: seen.append(run.norms()))
    for step in range(2):

        def closure(step=step):
            run.optimizer.zero_grad()
            (loss := run.loss(step)).backward()
            return loss

        seen.append(run.optimizer.step(closure).item())
    return [each for each in seen if each != "before"], seen.count("before")


@loop
def post_accumulate_hooks(run):
    def mask(parameter):
        parameter.grad[5:] = 0

    run.model.blocks[0].up.weight.register_post_accumulate_grad_hook(mask)
    return list(run.steps())


@loop
def grad_scaler(run):
    seen, scaler = [], torch.amp.GradScaler("cpu", init_scale=1000.0, growth_interval=2)
    for step in range(5):
        overflows = step == 1 and dist.get_rank() == 1
        scaler.scale(run.loss(step) * (torch.inf if overflows else 1)).backward()
        if step % 2 == 0:
            scaler.unscale_(run.optimizer)
            seen.append(nn.utils.clip_grad_norm_(run.model.parameters(), 0.05).item())
        scaler.step(run.optimizer)
        scaler.update()
        run.optimizer.zero_grad()
        seen.append(scaler.get_scale())
    return seen


@loop
def schedulers(run):
    plateau = optim.lr_scheduler.ReduceLROnPlateau(run.optimizer, patience=0, factor=0.5)
    warm_up = optim.lr_scheduler.LinearLR(run.optimizer, 0.1, total_iters=3)
    for step in range(4):
        run.loss(step).backward()
        run.optimizer.step()
        run.optimizer.zero_grad()
        warm_up.step()
        plateau.step(step)
    return run.optimizer.param_groups[0]["lr"]


@loop
def several_roots_and_some_inputs(run):
    for step in range(2):
        loss = run.loss(step)
        torch.autograd.backward([loss, loss.square()], [None, torch.tensor(0.5).to(loss)])
        run.optimizer.step()
        run.optimizer.zero_grad()


@loop
def saving_from_rank_0_alone(run):
    saved = [None]
    for step in run.steps(2):
        if step == 1 and dist.get_rank() == 0:
            saved[0] = through_a_file([run.model.state_dict(), run.optimizer.state_dict()])
        dist.barrier()
    dist.broadcast_object_list(saved)
    weights, state = saved[0]
    run.model.load_state_dict(weights)
    run.optimizer.load_state_dict(copy.deepcopy(state))
    list(run.steps(2))
    return weights, state["state"], state["param_groups"][0]["params"]


@loop
def editing_the_optimizers_state(run):
    seen, weight = [], run.model.blocks[0].up.weight
    for step in run.steps(5):
        state = run.optimizer.state
        seen.append(
            [
                len(state),
                weight in state,
                {k: v.cpu().clone() for k, v in state.get(weight, {}).items()},
            ]
        )
        if step == 1:
            next(each for each in state[weight].values() if each.ndim).mul_(0.5)
            del state[run.model.blocks[1].up.weight]
        elif step == 2:
            state.clear()
        elif step == 3:
            run.optimizer.state = defaultdict(dict)
    return seen


@loop
def editing_weights(run):
    first, second, third = run.model.blocks
    for step in range(3):
        run.loss(step).backward()
        with torch.no_grad():
            third.down.bias.mul_(0.9)
            run.optimizer.step()
            first.up.bias.clamp_(-0.05, 0.05)
            first.down.weight.data.copy_(first.down.weight.data.flip(0))
            second.up.weight.data = 0.5 * (second.up.weight.data + first.up.weight.data)
        run.optimizer.zero_grad()


@loop
def swapping_weights_for_an_evaluation(run):
    for step in range(2):
        run.loss(step).backward()
        run.optimizer.step()
        run.optimizer.zero_grad()
        backup = copy.deepcopy(run.model.state_dict())
        run.model.load_state_dict({name: value / 2 for name, value in backup.items()})
        with torch.no_grad():
            seen = run.loss(0).item()
        run.model.load_state_dict(backup)
    return seen


@loop
def weight_averages(run):
    seen, averaging = [], optim.swa_utils.get_ema_multi_avg_fn(0.6)
    averages = [optim.swa_utils.AveragedModel(run.model, multi_avg_fn=f) for f in (averaging, None)]
    for step in range(5):
        run.loss(step).backward()
        run.optimizer.step()
        run.optimizer.zero_grad()
        with torch.no_grad():
            run.model.blocks[0].up.bias.clamp_(-0.05, 0.05)
        for each in averages:
            each.update_parameters(run.model)
        if step == 2 and dist.get_rank() == 0:
            seen.append(through_a_file(averages[0].state_dict()))
    tokens = toys.sentences(2).to(run.device)
    return seen, [each(tokens).item() for each in averages]


def observe(name, wrap, make_optimizer=toys.adamw):
    """`wrap(model, optimizer)` returns what to call, and whatever must be kept."""
    torch.manual_seed(dist.get_rank())
    model = toys.Net()
    optimizer = make_optimizer(model)
    forward, _kept = wrap(model, optimizer)
    seen = LOOPS[name](Run(model, forward, optimizer, model.head.weight.device))
    return seen or 0, through_a_file(model.state_dict())


def under_ddp(model, optimizer):
    return nn.parallel.DistributedDataParallel(model), None


def assert_like_ddp(wrap, names=LOOPS, make_optimizer=toys.adamw):
    """All ranks call it."""
    toys.shrink_thresholds()
    for name in names:
        expected = observe(name, under_ddp, make_optimizer)
        try:
            torch.testing.assert_close(
                observe(name, wrap, make_optimizer), expected, atol=2e-5, rtol=1e-4
            )
        except BaseException as error:
            error.add_note(f"In the loop {name}.")
            raise
