"""Through the adapters: a trained tensor outside the model, and tensor-parallel edits."""

import pytest
import torch
from torch import nn

import shoal.compat.deepspeed as deepspeed
from shoal.compat import hf
from tests.compat.test_deepspeed_engine import PLAIN_SGD, start
from tests.support import ranks, small_models, toys
from tests.support.trainers import assert_alike, run

LIMIT, STEPS = 0.5, 3


def begin():
    torch.manual_seed(0)
    model, scale, rows = nn.Linear(4, 2), nn.Parameter(torch.tensor(2.0)), torch.randn(6, 4)
    optimizer = torch.optim.SGD([*model.parameters(), scale], 0.1, momentum=0.9)
    return model, scale, rows, optimizer


def loss_of(model, scale, rows):
    return (model(rows) * scale).square().mean()


def under_deepspeed(rank, size, folder, steps, resumes):
    model, scale, rows, optimizer = begin()
    config = {"train_batch_size": 6, "gradient_clipping": LIMIT, "zero_optimization": {"stage": 3}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    resumes and engine.load_checkpoint(folder)
    while engine.global_steps < steps:
        engine.backward(loss_of(engine, scale, rows[rank::size])), engine.step()
    engine.save_checkpoint(folder)
    engine.destroy()
    return model, scale


def under_the_accelerator(rank, size, folder, steps, resumes):
    (model, scale, rows, optimizer), accelerator = begin(), hf.Accelerator()
    model, optimizer = accelerator.prepare(model, optimizer)
    resumes and accelerator.load_state(folder)
    for _ in range(steps - resumes):
        accelerator.backward(loss_of(model, scale, rows[rank::size]))
        accelerator.clip_grad_norm_([*model.parameters(), scale], LIMIT)
        optimizer.step(), optimizer.zero_grad()
    accelerator.save_state(folder)
    optimizer.driver.close()
    return model, scale


def under_the_trainer(rank, size, folder, steps, resumes):
    class Scaling(hf.Trainer):
        def compute_loss(self, model, inputs, **_):
            return loss_of(model, scale, inputs["input"])

    model, scale, rows, optimizer = begin()
    options = {"max_steps": steps, "max_grad_norm": LIMIT, "lr_scheduler_type": "constant"}
    args = hf.TrainingArguments(folder, per_device_train_batch_size=6 // size, **options)
    data = [{"input": row} for row in rows]
    trainer = Scaling(model, args, train_dataset=data, optimizers=(optimizer, None))
    trainer.train(resumes)
    trainer.release_model()
    return model, scale


@pytest.mark.sweep
@pytest.mark.parametrize("size", [2, 1, 3])
def test_a_tensor_outside_the_model_is_summed_clipped_and_resumed(tmp_path, placement, size):
    plain, expected, rows, optimizer = begin()
    for _ in range(STEPS):
        loss_of(plain, expected, rows).backward()
        nn.utils.clip_grad_norm_([*plain.parameters(), expected], LIMIT)
        optimizer.step(), optimizer.zero_grad()

    def work(rank):
        for train in (under_the_trainer, under_the_accelerator, under_deepspeed):
            train(rank, size, tmp_path / train.__name__, 1, False)
            model, scale = train(rank, size, tmp_path / train.__name__, STEPS, True)
            assert_alike((model.state_dict(), scale), (plain.state_dict(), expected))

    run(work, size)


@pytest.mark.slow
def test_gathered_parameters_edits_a_tensor_parallel_model_and_keeps_fp32(placement):
    def work(rank):
        torch.manual_seed(0)
        model, expected = small_models.llama(), small_models.llama().state_dict()
        split = {"tensor_parallel": {"autotp_size": 2}, "bf16": {"enabled": True}}
        engine = start(model, **PLAIN_SGD, **split)
        with deepspeed.zero.GatheredParameters(model.parameters(), modifier_rank=0):
            if rank == 0:
                model.load_state_dict(expected)
        weights = engine.module.named_parameters(remove_duplicate=False)
        found = {name: deepspeed.utils.safe_get_full_fp32_param(each) for name, each in weights}
        toys.assert_same_tensors(found, expected)
        name = "model.layers.0.mlp.up_proj.weight"
        with deepspeed.zero.GatheredParameters(weight := model.get_parameter(name)):
            assert torch.equal(weight, expected[name].bfloat16())

    ranks.run(work, 2)
