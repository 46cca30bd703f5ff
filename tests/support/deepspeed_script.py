"""A DeepSpeed user's script, and the configs that it is run with. It takes either package."""

import torch
from torch import nn

STEPS = 20


def adam(**params):
    return {"type": "Adam", "params": {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-6, **params}}


def schedule(name, **params):
    return {"scheduler": {"type": name, "params": params}}


def stage(number, **others):
    return {"zero_optimization": {"stage": number, **others}}


SGD = {"optimizer": {"type": "SGD", "params": {"lr": 0.05, "momentum": 0.9}}}
SGD["zero_allow_untested_optimizer"] = True
WARMUP = {"warmup_num_steps": 6, "warmup_max_lr": 0.02}
CYCLE = {"cycle_min_lr": [0.001, 0.002], "cycle_max_lr": [0.01, 0.02], "cycle_first_step_size": 6}
CASES = {
    "Adam, which decouples": stage(2),
    "Adam with L2": {"optimizer": adam(adam_w_mode=False)} | stage(1),
    "AdamW, whatever its mode": {"optimizer": adam(adam_w_mode=False) | {"type": "AdamW"}},
    "Adam without bias correction": {"optimizer": adam(bias_correction=False, lr=0.003)},
    "torch's AdamW": {"optimizer": {"type": "adam", "params": {"torch_adam": True, "eps": 1e-6}}},
    "offloaded Adam": stage(2, cpu_offload=True),
    "Adagrad": {"optimizer": {"type": "Adagrad", "params": {"lr": 0.02, "eps": 1e-6}}},
    "RMSprop": {"optimizer": {"type": "RMSprop", "params": {"lr": 0.001, "eps": 1e-4}}},
    "clipping by default": SGD | stage(1),
    "tight clipping": SGD | {"gradient_clipping": 0.05} | stage(2),
    "tight clipping in stage 0": SGD | {"gradient_clipping": 0.05},
    "no clipping": SGD | {"gradient_clipping": 0} | stage(2),
    **{
        f"accumulation in stage {number}": SGD | {"train_batch_size": 12} | stage(number)
        for number in range(3)
    },
    "summed gradients": SGD
    | {"gradient_allreduce_op": "SUM", "train_batch_size": 8, "gradient_clipping": 5},
    "WarmupLR": schedule("WarmupLR", warmup_num_steps=7) | stage(2),
    "linear WarmupLR": schedule("WarmupLR", **WARMUP, warmup_type="linear", warmup_min_lr=0.001),
    "WarmupDecayLR": schedule("WarmupDecayLR", **WARMUP, total_num_steps=17) | stage(1),
    "WarmupDecayLR by default": schedule("WarmupDecayLR", warmup_num_steps=1, total_num_steps=9),
    "WarmupCosineLR": schedule(
        "WarmupCosineLR", warmup_num_steps=4, total_num_steps=15, warmup_min_ratio=0.1
    )
    | {"train_batch_size": 8},
    "OneCycle": schedule(
        "OneCycle", **CYCLE, cycle_min_mom=[0.8, 0.85], decay_step_size=2, decay_lr_rate=0.1
    )
    | stage(2),
    "OneCycle in stairs": schedule(
        "OneCycle", **CYCLE, cycle_second_step_size=9, cycle_first_stair_count=3
    ),
    "LRRangeTest": schedule("LRRangeTest", lr_range_test_step_size=3, lr_range_test_step_rate=2),
    "LRRangeTest in stairs": schedule(
        "LRRangeTest", lr_range_test_step_size=4, lr_range_test_staircase=True
    ),
    "torch's StepLR": schedule("StepLR", step_size=5, gamma=0.5),
}


def train(deepspeed, case):
    """The rates of each update, and the last weights."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
    data = torch.utils.data.TensorDataset(torch.randn(50, 4), 3 * torch.randn(50, 2))
    config = {"train_micro_batch_size_per_gpu": 2, "optimizer": adam()} | CASES[case]
    groups = [{"params": list(layer.parameters())} for layer in model[::2]]
    engine, *_ = deepspeed.initialize(model=model, model_parameters=groups, config=config)
    loader = engine.deepspeed_io(data, num_local_io_workers=0)
    rates, batches = [], deepspeed.utils.RepeatingLoader(loader)
    while engine.global_steps < STEPS:
        inputs, targets = next(batches)
        engine.backward(nn.functional.mse_loss(engine(inputs), targets))
        if engine.is_gradient_accumulation_boundary():
            rates.append(engine.get_lr())
        engine.step()
    counts = [engine.micro_steps, engine.global_samples, engine.train_batch_size()]
    weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    engine.destroy()
    return {"rates": rates, "counts": counts, "weights": weights.tolist()}


def compare(ours, theirs):
    """Returns the largest difference of a weight."""
    assert ours["counts"] == theirs["counts"]
    rates = (torch.tensor(run["rates"], dtype=torch.float64) for run in (ours, theirs))
    torch.testing.assert_close(*rates, rtol=1e-12, atol=0)
    weights = [torch.tensor(run["weights"]) for run in (ours, theirs)]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5)
    return (weights[0] - weights[1]).abs().max().item()
