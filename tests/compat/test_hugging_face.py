"""The Trainer and the Accelerator, against the stock ones in one process."""

import json
import os

import accelerate
import peft
import pytest
import torch
import transformers
from torch import nn

import shoal
from shoal.compat import hf
from shoal.compat.hf import _accelerator, _arguments
from tests.support import loops, small_models, toys
from tests.support.trainers import BATCH, assert_alike, make_trainer, run, samples, train

AUTO = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "eps", "betas"], "auto")},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(["warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"),
    },
}


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_two_ranks_match_the_stock_trainer_and_resume_on_three(tmp_path, placement, lora):
    expected = train(transformers, tmp_path / "stock", 1, lora=lora)
    assert_alike(train(hf, tmp_path / "two", 2, lora=lora), expected)
    for source in ("two", "stock"):
        resume = str(tmp_path / source / "checkpoint-4")
        assert_alike(train(hf, tmp_path / "three", 3, resume, lora=lora), expected)
    if lora:
        assert peft.PeftModel.from_pretrained(small_models.llama(), tmp_path / "two/checkpoint-4")
        manifest = json.loads(next(tmp_path.glob("two/*-4/shoal/*/manifest.json")).read_text())
        assert all("lora_" in name for name in manifest["model"])


def test_a_deepspeed_config_is_filled_from_the_arguments(tmp_path):
    options = {"deepspeed": AUTO, "bf16": True, "warmup_steps": 4, "max_steps": 8}
    figures, _, weights = uninterrupted = train(hf, tmp_path / "a", 2, **options)
    rates = [0, 0, 0.005, 0.007925, 0.01, 0.01, 0.0075, 0.005]
    assert figures[:, 2].tolist() == pytest.approx(rates, abs=1e-6)
    assert {weight.dtype for weight in weights.values()} == {torch.bfloat16}
    resumed = train(hf, tmp_path / "b", 2, str(tmp_path / "a/checkpoint-4"), **options)
    toys.assert_same_tensors(resumed[2], uninterrupted[2])


def test_what_cannot_work_is_refused(tmp_path):
    def work(rank):
        with pytest.raises(shoal.ConfigError, match="The job has 2 ranks, and Accelerate sees 1"):
            hf.Trainer(small_models.llama(), transformers.TrainingArguments(tmp_path))
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        with pytest.raises(shoal.ConfigError, match=r"clipping is 2.0, and max_grad_norm is 0.5"):
            make_trainer(hf, tmp_path, deepspeed=AUTO | {"gradient_clipping": 2})

    run(work, 2)


@pytest.mark.sweep
def test_a_subclass_generates_and_ends_with_its_best_model(tmp_path, placement):
    class Diverging(transformers.Seq2SeqTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, **others):
            result = super().compute_loss(model, inputs, return_outputs, **others)
            return -result if model.training and self.state.global_step >= 2 else result

    def work(rank, base):
        package = transformers if base is None else hf
        package.OurTrainer = Diverging if base is None else type("Ours", (base, Diverging), {})
        package.OurTrainingArguments = package.Seq2SeqTrainingArguments
        options = {"save_steps": 2, "eval_steps": 2, "eval_strategy": "steps", "warmup_steps": 0}
        folder = tmp_path / package.__name__
        trainer = make_trainer(package, folder, kind="Our", load_best_model_at_end=True, **options)
        trainer.train()
        assert trainer.state.best_global_step == 2
        trainer.args.predict_with_generate, trainer.model.config.pad_token_id = True, 0
        tokens = trainer.predict(samples(6), max_length=14, pad_token_id=0, eos_token_id=3)
        return tokens.predictions.clip(0).tolist()

    expected = run(lambda rank: work(rank, None), 1)
    assert run(lambda rank: work(rank, hf.TrainerMixin), 2) == expected * 2


def loop(accelerator, model, optimizer, loader, scheduler, epochs):
    norms = []
    for batch in (batch for _ in range(epochs) for batch in loader):
        with accelerator.accumulate(model):
            accelerator.backward(model(batch).square().mean())
            if accelerator.sync_gradients:
                norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.1))
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
    return norms


def start(package, steps, dummies=False, **options):
    torch.manual_seed(0)
    accelerator = package.Accelerator(gradient_accumulation_steps=steps, cpu=True, **options)
    model = nn.Sequential(nn.Linear(40, 40), nn.Linear(40, 40))
    loader = torch.utils.data.DataLoader(torch.randn(24, 40), batch_size=2)
    if dummies:
        optimizer = hf.DummyOptim(model.parameters(), lr=0.1, eps=1e-6, betas=(0.9, 0.99))
        scheduler = hf.DummyScheduler(optimizer, total_num_steps=6, warmup_num_steps=2)
    else:
        optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
        # Accelerate steps it once for each rank.
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, accelerator.num_processes, 0.9)
    return accelerator, *accelerator.prepare(model, optimizer, loader, scheduler)


@pytest.mark.medium
def test_the_accelerator_matches_the_stock_one_and_resumes(tmp_path, placement):
    def work(package, steps, epochs, load=False, save=False):
        accelerator, model, *rest = start(package, steps)
        load and accelerator.load_state(tmp_path)
        norms = loop(accelerator, model, *rest, epochs)
        save and accelerator.save_state(tmp_path)
        return norms, {k: v.clone() for k, v in accelerator.get_state_dict(model).items()}

    (expected,) = run(lambda _: work(accelerate, 4, 2), 1)
    assert_alike(run(lambda _: work(hf, 2, 2), 2)[0], expected)
    run(lambda _: work(hf, 2, 1, save=True), 2)
    assert_alike(run(lambda _: work(hf, 2, 1, load=True), 2)[0][1], expected[1])


def test_the_accelerator_replaces_the_dummy_optimizer_and_scheduler():
    def work(rank):
        accelerator, model, optimizer, *rest = start(hf, 2, dummies=True, shoal_config=AUTO)
        loop(accelerator, model, optimizer, *rest, 1)
        return optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["betas"]

    assert run(work, 2)[0] == (0.1, (0.9, 0.99))


@pytest.mark.medium
@pytest.mark.sweep
def test_a_callback_on_one_rank_a_second_run_with_other_arguments_and_a_merge(tmp_path, placement):
    class Sampling(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.is_world_process_zero:
                model.generate(input_ids=toys.sentences(1), max_new_tokens=2, pad_token_id=0)

    def work(rank):
        options = {"deepspeed": AUTO, "max_steps": 2, "trainer": {"callbacks": [Sampling()]}}
        trainer, rates = make_trainer(hf, tmp_path, lora=True, **options), []
        for trainer.args.learning_rate in (0.5, 0.25):
            trainer.train()
            rates.append(trainer.lr_scheduler.max_lrs)
            trainer.release_model()
        return rates, type(trainer.model.merge_and_unload()).__name__

    assert run(work, 2)[1] == ([[0.5], [0.25]], "LlamaForCausalLM")


@pytest.mark.parametrize("kind", ["Accelerator", "Trainer"])
def test_the_tasks_of_srun_are_ranks_on_a_host_with_a_gpu(tmp_path, kind):
    class Scale(nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).mean()}

    def work(rank):
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
            del os.environ[name]
        os.environ.update(SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank), SLURM_STEP_NUM_TASKS="2")
        with pytest.raises(shoal.ConfigError, match="The job has 2 ranks, and Accelerate sees 1"):
            hf.Trainer(Scale(1, 1), transformers.TrainingArguments(tmp_path))
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        _accelerator.has_gpu = _arguments.has_gpu = lambda: True
        # The CPU and Gloo stand for the GPU and NCCL that Accelerate would find.
        accelerate.state.get_torch_accelerator_backend = lambda: ("cpu", None)
        accelerate.state.get_distributed_backend = lambda _: "gloo"
        nn.init.zeros_((model := Scale(1, 1, bias=False)).weight)
        rows = [{"x": torch.tensor([value])} for value in (1.0, 2.0, 3.0, 4.0)]
        optimizer = torch.optim.SGD(model.parameters(), 1)
        if kind == "Trainer":
            options = {"per_device_train_batch_size": 2, "max_steps": 1, "max_grad_norm": 0}
            args = hf.TrainingArguments(tmp_path, save_strategy="no", **options)
            trainer = hf.Trainer(model, args, train_dataset=rows, optimizers=(optimizer, None))
            trainer.train()
            return -trainer.accelerator.get_state_dict(model)["weight"].item(), args.should_save
        accelerator, loader = hf.Accelerator(), torch.utils.data.DataLoader(rows, 2)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        accelerator.backward(model(**next(iter(loader)))["loss"])
        optimizer.step()
        return -accelerator.get_state_dict(model)["weight"].item(), accelerator.is_main_process

    assert run(work, 2) == [(2.5, True), (2.5, False)]


@pytest.mark.sweep
def test_a_callback_edits_the_gradient_before_the_step(tmp_path, placement):
    class Editing(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            model.lm_head.weight.grad[20:] = 0
            model.model.norm.weight.grad = None
            if state.global_step == 1:
                model.zero_grad()  # That skips the update.

    options = {"trainer": {"callbacks": [Editing]}, "max_steps": 3, "warmup_steps": 0}
    expected = train(transformers, tmp_path / "stock", 1, **options)
    assert_alike(train(hf, tmp_path / "ours", 2, **options), expected)


@pytest.mark.slow
def test_a_resume_that_would_not_be_exact_fails(tmp_path):
    def work(rank):
        def save(package, name, **options):
            make_trainer(package, tmp_path / name, max_steps=2, save_steps=2, **options).train()
            return str(tmp_path / name / "checkpoint-2")

        ours, stock = save(hf, "ours"), save(transformers, "stock")
        with pytest.raises(RuntimeError, match=r"Resume with shoal\.compat\.hf\.Trainer"):
            make_trainer(transformers, tmp_path).train(ours)
        assert make_trainer(hf, tmp_path, max_steps=2).train(ours).global_step == 2  # It had ended.
        with pytest.raises(shoal.CheckpointError, match="has no optimizer state"):
            make_trainer(hf, tmp_path).train(save(hf, "weights", save_only_model=True))
        for checkpoint in (ours, stock):
            halved = {"gradient_accumulation_steps": BATCH // 2, "max_steps": 3}
            with pytest.raises(shoal.CheckpointError, match="repeated or skipped"):
                make_trainer(hf, tmp_path, **halved).train(checkpoint)
            trainer = make_trainer(hf, tmp_path, ignore_data_skip=True, **halved)
            assert trainer.train(checkpoint).global_step == 3

    run(work, 1)


@pytest.mark.slow
def test_a_subclass_that_makes_its_own_optimizer_resumes_and_gets_the_schedule(tmp_path):
    class Own(hf.Trainer):
        def create_optimizer(self):
            return transformers.Trainer.create_optimizer(self)

    def work(rank):
        hf.OwnTrainer, hf.OwnTrainingArguments = Own, hf.TrainingArguments
        (stock := make_trainer(transformers, tmp_path / "stock")).train()
        trainer = make_trainer(hf, tmp_path, kind="Own")
        trainer.train(str(tmp_path / "stock/checkpoint-4"))
        assert_alike(trainer.accelerator.get_state_dict(trainer.model), stock.model.state_dict())
        trainer.train(str(tmp_path / "stock/checkpoint-4"))  # Now it has an engine.
        assert_alike(trainer.accelerator.get_state_dict(trainer.model), stock.model.state_dict())
        config = {"scheduler": AUTO["scheduler"]}
        (trainer := make_trainer(hf, tmp_path, kind="Own", deepspeed=config, max_steps=1)).train()
        assert trainer.lr_scheduler.max_lrs == [0.01, 0.01]

    run(work, 1)


@pytest.mark.slow
def test_experts_that_save_pretrained_renames_are_resumed_from_a_stock_checkpoint(tmp_path):
    def work(rank):
        stock, ours = (
            make_trainer(package, tmp_path / package.__name__, build=small_models.mixtral)
            for package in (transformers, hf)
        )
        stock.train()
        ours.train(str(tmp_path / "transformers/checkpoint-4"))
        assert_alike(ours.accelerator.get_state_dict(ours.model), stock.model.state_dict())

    run(work, 1)


def test_the_accelerator_refuses_what_it_would_get_wrong():
    def work(rank):
        for section in ("optimizer", "scheduler"):
            with pytest.raises(shoal.ConfigError, match=f"{section} would have no effect"):
                start(hf, 1, shoal_config={section: AUTO[section]})
        accelerator, model, *_ = start(hf, 1)
        other = accelerator.prepare(nn.Linear(40, 1))
        with pytest.raises(shoal.ShoalError, match="A Linear got gradients"):
            accelerator.backward(other(model(torch.ones(40))).sum())

    run(work, 2)


def test_an_accelerator_takes_gradients_set_by_hand_inputs_and_accelerates_own_files(tmp_path):
    def train(rank):
        accelerator = hf.Accelerator()
        model, optimizer = accelerator.prepare(net := toys.Net(), toys.sgd(net))
        before = model.head.weight.detach().clone()
        model.head.weight.grad = torch.ones_like(before)
        optimizer.step()
        optimizer.zero_grad()
        torch.testing.assert_close(model.head.weight, before - 0.1 * (1 + 0.01 * before))
        accelerate.Accelerator.save_state(accelerator, tmp_path)
        accelerator.wait_for_everyone()
        results = []
        for _ in range(2):
            accelerator.backward(model(toys.sentences(2, seed=rank)), inputs=[model.head.weight])
            optimizer.step()
            optimizer.zero_grad()
            results.append(loops.through_a_file(model.state_dict()))
            accelerator.load_state(tmp_path)
        toys.assert_same_tensors(*results)

    run(train, 2)
