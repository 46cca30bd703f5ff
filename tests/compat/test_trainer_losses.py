"""The Trainer on each kind of head and loss, against plain PyTorch on the whole batch.

Every run accumulates, and ends with a short batch.
"""

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import shoal
from shoal.compat import hf
from tests.support import small_models
from tests.support.toys import VOCABULARY
from tests.support.trainers import run

BATCH, SAMPLES, LENGTH, RATE = 12, 15, 8, 0.1  # The last batch leaves a rank of three with nothing.
ENCODER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
ENCODER |= {"num_attention_heads": 2, "vocab_size": VOCABULARY}


def bert(head, **options):
    rates = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(**ENCODER, **rates, **options)
    return getattr(transformers, f"BertFor{head}")(config)


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(
        vocab_size=VOCABULARY, dropout_rate=0, decoder_start_token_id=0, **sizes
    )
    return transformers.T5ForConditionalGeneration(config)


def ctc(reduction):
    rates = ["hidden", "activation", "attention", "feat_proj", "final"]
    config = transformers.Wav2Vec2Config(
        **ENCODER | {f"{name}_dropout": 0.0 for name in rates},
        conv_dim=(8,),
        conv_stride=(2,),
        conv_kernel=(2,),
        layerdrop=0.0,
        num_conv_pos_embeddings=2,
        num_conv_pos_embedding_groups=2,
        apply_spec_augment=False,
        ctc_loss_reduction=reduction,
    )
    return transformers.Wav2Vec2ForCTC(config)


def tokens(most=VOCABULARY):
    return torch.randint(1, most, (SAMPLES, LENGTH))


def padded(most=VOCABULARY):
    """Of unequal lengths. The first two, which make a micro-batch, have none."""
    lengths = torch.randint(2, LENGTH, (SAMPLES, 1)) * (torch.arange(SAMPLES)[:, None] > 1)
    return tokens(most).masked_fill(torch.arange(LENGTH) >= lengths, -100)


def choices(count):
    return torch.randint(count, (SAMPLES,))


def text(**labels):
    return {"input_ids": tokens(), **labels}


def sounds():
    return {"input_values": torch.randn(SAMPLES, 40), "labels": padded().roll(1, 0)}


def own_loss(model, inputs):
    return model(**inputs).loss


def class_weighted(model, inputs):
    logits = model(input_ids=inputs["input_ids"]).logits
    return functional.cross_entropy(logits, inputs["labels"], torch.tensor([0.1, 1.0, 3.0]))


def smoothed(model, inputs):
    logits, labels = model(**inputs).logits.flatten(0, 1), inputs["labels"].flatten()
    return functional.cross_entropy(logits, labels, label_smoothing=0.1)


def by_count(outputs, labels, num_items_in_batch):
    losses = functional.cross_entropy(outputs.logits.mT, labels, reduction="none")
    return losses.sum() / num_items_in_batch.clamp(min=1)


class ClassWeighted(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return class_weighted(model, inputs)


class OwnStep(hf.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.compute_loss(model, inputs) / self.args.gradient_accumulation_steps
        self.accelerator.backward(loss)
        return loss.detach()


class Gathering(hf.Trainer):
    """As TRL's trainers for preferences do."""

    loss_is_scaled_for_ga = False

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        self.accelerator.gather(outputs.logits.detach())
        return outputs.loss


class Regression(nn.Linear):
    def forward(self, inputs, labels):
        return transformers.modeling_outputs.MaskedLMOutput(
            loss=(super().forward(inputs) - labels).square().mean()
        )


def classifier():
    return bert("SequenceClassification", num_labels=3), text(labels=choices(3))


def tagger():
    return bert("TokenClassification", num_labels=3), text(labels=padded(3))


KINDS = {
    "classifier": classifier,
    "t5": lambda: (t5(), text(labels=padded())),
    "llama": lambda: (small_models.llama(), text(labels=padded())),
    "gpt2": lambda: (small_models.gpt2(), text(labels=padded())),
    "llama classifier": lambda: (
        transformers.LlamaForSequenceClassification(
            transformers.LlamaConfig(**ENCODER, pad_token_id=0, num_labels=3)
        ),
        text(labels=choices(3)),
    ),
    "masked": lambda: (bert("MaskedLM"), text(labels=padded())),
    "tagger": tagger,
    "regression": lambda: (
        bert("SequenceClassification", num_labels=1),
        text(labels=torch.randn(SAMPLES)),
    ),
    "multi-label": lambda: (
        bert("SequenceClassification", num_labels=3),
        text(labels=torch.rand(SAMPLES, 3).round()),
    ),
    "answers": lambda: (
        bert("QuestionAnswering"),
        text(start_positions=choices(LENGTH), end_positions=choices(LENGTH)),
    ),
    "ctc mean": lambda: (ctc("mean"), sounds()),
    "ctc sum": lambda: (ctc("sum"), sounds()),
    "plain module": lambda: (
        Regression(4, 2),
        {"inputs": torch.randn(SAMPLES, 4), "labels": torch.randn(SAMPLES, 2)},
    ),
}
CASES = {name: {"make": make} for name, make in KINDS.items()} | {
    "class weights": {"make": classifier, "trainer": ClassWeighted, "loss": class_weighted},
    "own step": {"make": tagger, "trainer": OwnStep},
    "gathering": {"make": classifier, "trainer": Gathering},
    "function": {"make": tagger, "function": by_count},
    "smoothing": {"make": tagger, "loss": smoothed, "label_smoothing_factor": 0.1},
    "stream": {"make": tagger, "is_stream": True},
    "undispatched": {
        "make": tagger,
        "is_stream": True,
        "accelerator_config": {"dispatch_batches": False},
    },
    "compiled": {"make": tagger, "is_compiled": True},
}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def make_trainer(folder, size, model, columns, trainer=hf.Trainer, function=None, **options):
    rows = [{name: column[i] for name, column in columns.items()} for i in range(SAMPLES)]
    data = Stream(rows) if options.pop("is_stream", False) else rows
    args = hf.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        gradient_accumulation_steps=BATCH // 2 // size,
        train_sampling_strategy="sequential",
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_steps=2,
        max_grad_norm=2,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        **options,
    )
    return trainer(model, args, train_dataset=data, compute_loss_func=function), rows


def train_plainly(model, columns, loss_of):
    optimizer, figures = torch.optim.SGD(model.parameters(), RATE), []
    for start in range(0, SAMPLES, BATCH):
        loss = loss_of(model, {name: each[start:][:BATCH] for name, each in columns.items()})
        loss.backward()
        figures.append([loss.item(), nn.utils.clip_grad_norm_(model.parameters(), 2).item()])
        optimizer.step(), optimizer.zero_grad()
    return figures


def compare(folder, size, make, loss=own_loss, is_compiled=False, **options):
    (torch.manual_seed(0), plain := make(), torch.manual_seed(0), ours := make())
    expected = train_plainly(*plain, loss)
    if is_compiled:
        ours[0].compile(backend="aot_eager")
    trainer, _ = make_trainer(folder, size, *ours, **options)
    trainer.train()
    trainer.release_model()
    figures = [[line["loss"], line["grad_norm"]] for line in trainer.state.log_history[:2]]
    torch.testing.assert_close(
        (figures, ours[0].state_dict()), (expected, plain[0].state_dict()), rtol=1e-4, atol=1e-5
    )


def compare_all(folder, size, names):
    def work(rank):
        for name in names:
            try:
                compare(folder, size, **CASES[name])
            except Exception as error:
                error.add_note(f"The case is {name}.")
                raise

    run(work, size, limit=240)


def test_a_classifier_and_t5_on_two_ranks(tmp_path):
    compare_all(tmp_path, 2, ["classifier", "t5"])


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
def test_by_samples_by_tokens_and_summed(tmp_path, placement, size):
    compare_all(tmp_path, size, ["classifier", "t5", "ctc sum"])


@pytest.mark.slow
def test_every_kind_on_three_ranks(tmp_path, placement):
    compare_all(tmp_path, 3, [name for name in CASES if name != "compiled"])


@pytest.mark.slow
def test_a_compiled_loss_is_weighted_by_its_labels(tmp_path):
    compare_all(tmp_path, 1, ["compiled"])


@pytest.mark.slow
def test_two_replicas_of_a_tensor_parallel_model_read_a_stream(tmp_path):
    options = {"is_stream": True, "deepspeed": {"tensor_parallel": {"autotp_size": 2}}}
    run(lambda _: compare(tmp_path, 2, KINDS["llama"], **options), 4)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 3])
def test_an_evaluation_is_that_of_one_process(tmp_path, size):
    def work(rank):
        for name in ("classifier", "stream", "undispatched"):
            torch.manual_seed(0)
            model, columns = classifier()
            with torch.no_grad():
                expected = model(**columns)
            options = {key: value for key, value in CASES[name].items() if key != "make"}
            trainer, _ = make_trainer(tmp_path, size, model, columns, **options)
            found = trainer.predict(trainer.train_dataset)
            torch.testing.assert_close(found.predictions, expected.logits.numpy())
            assert found.metrics["test_loss"] == pytest.approx(expected.loss.item()), name

    run(work, size)


@pytest.mark.slow
def test_means_over_different_counts_are_refused_until_the_script_chooses(tmp_path):
    def work(rank):
        torch.manual_seed(0)
        columns = text(labels=padded().clamp(max=5).index_fill(1, torch.tensor(0), 1))
        columns["next_sentence_label"] = choices(2)
        trainer, _ = make_trainer(tmp_path, 2, model := bert("PreTraining"), columns)
        with torch.no_grad():
            pairs = ({k: v[i : i + 2] for k, v in columns.items()} for i in range(0, BATCH, 2))
            expected = torch.stack([own_loss(model, pair) for pair in pairs]).mean().item()
        with pytest.raises(shoal.ShoalError, match="loss_is_scaled_for_ga = False"):
            trainer.train()
        trainer.loss_is_scaled_for_ga = False
        trainer.train()
        assert trainer.state.log_history[0]["loss"] == pytest.approx(expected)

    run(work, 2)
