"""`shoal train`, on a toy model."""

import json
import shutil

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

from shoal.recipes.train.output import Output
from tests.support import small_models, templates, toys
from tests.support.commands import SHOAL, in_process, on_hosts, printed, shoal
from tests.support.namespaces import FIRST
from tests.support.recipes import ANSWER, QUESTION, TEXT, chat_model, metrics, reply_of, write_chats


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    small_models.llama(vocabulary=257, attention_dropout=0.1).save_pretrained(folder)
    small_models.byte_tokenizer().save_pretrained(folder)
    (folder / "generation_config.json").write_text('{"temperature": 0.6}')  # Without do_sample.
    (folder.parent / "fox.txt").write_text(TEXT)
    return folder


def train(model, output, *options):
    usual = ["--seq-len", 32, "--steps", 12, "--lr", 0.01, "--threads", 1]
    return shoal("train", "--model", model, "--output", output, *usual, *options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def loss_of(folder):
    tokens = AutoTokenizer.from_pretrained(folder)(TEXT[:32], return_tensors="pt")["input_ids"]
    return AutoModelForCausalLM.from_pretrained(folder)(tokens, labels=tokens).loss.item()


@pytest.fixture(scope="module")
def trained(model):
    output = model.parent / "trained"
    result = train(model, output, "--data", model.parent / "fox.txt", "-n", 2, "--tensorboard")
    assert result.returncode == 0, result.stderr
    assert "tokens/s" in result.stdout and "held-out loss" in result.stdout
    return output


def test_it_learns_and_records(model, trained):
    lines = metrics(trained)
    assert [line["step"] for line in lines] == list(range(1, 13))
    assert lines[-1]["eval_loss"] < lines[0]["initial_eval_loss"] - 1
    assert loss_of(trained) == pytest.approx(lines[-1]["eval_loss"], abs=0.3)
    generation = json.loads((trained / "generation_config.json").read_text())
    assert (generation["temperature"], generation["eos_token_id"]) == (0.6, [0])
    board = EventAccumulator(str(next(trained.glob("tensorboard/*")))).Reload()
    assert [e.value for e in board.Scalars("loss")] == pytest.approx([x["loss"] for x in lines])


@pytest.mark.slow
def test_other_ranks_give_the_same_model_even_under_a_profile(model, trained, tmp_path):
    result = train(model, tmp_path, "--data", model.parent / "fox.txt", "-n", 3, "--profile")
    assert result.returncode == 0 and "is the slowest" in result.stdout
    assert {path.name for path in tmp_path.glob("profile/*")} == {"profile.html", "trace.json"}
    weights = (AutoModelForCausalLM.from_pretrained(f).state_dict() for f in (tmp_path, trained))
    toys.assert_same_tensors(*weights)


@pytest.mark.slow
def test_lora_in_bf16_on_text_and_chats_replaces_an_earlier_result(model, trained, tmp_path):
    output, chats = shutil.copytree(trained, tmp_path / "out"), tmp_path / "chats.jsonl"
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "fox"}]
    chats.write_text(json.dumps({"messages": messages}))
    options = ["--lora-rank", 4, "--precision", "bf16", "--activation-checkpointing", "-n", 2]
    data = ["--data", model.parent / "fox.txt", chats, "--micro-batch-size", 3]
    result = train(model, output, *data, *options)
    assert result.returncode == 0, result.stderr
    assert loss_of(trained) + 0.3 < loss_of(output) < loss_of(model) - 0.1
    assert metrics(output) != metrics(trained) and not list(output.glob("*unfinished*"))
    assert (output / "adapter/adapter_model.safetensors").exists()
    assert AutoTokenizer.from_pretrained(output).chat_template


@pytest.mark.slow
def test_a_failed_run_leaves_the_earlier_result(model, trained, tmp_path):
    output = shutil.copytree(trained, tmp_path / "out")
    before = contents(output)
    result = train(model, output, "--lr", 1e30, "-n", 2, "--eval-samples", 0)
    assert result.returncode == 1 and result.stderr.count("Training diverged") == 1
    assert "Traceback" not in result.stderr
    assert before.items() <= contents(output).items()


@pytest.mark.slow
def test_the_saved_model_stops_where_it_was_taught_to(tmp_path):
    options = [*chat_model(tmp_path, "glm4moe"), "--steps", 60, "-n", 1]
    result = shoal("train", *options, "--output", output := tmp_path / "out")
    assert result.returncode == 0, result.stderr
    assert reply_of(output) == "\n<think></think>\nfox<|user|>"
    result = shoal("generate", "--model", output, "--chat", "Who?", "--max-new-tokens", 40)
    assert result.stdout.split() == ["fox"]


@pytest.mark.slow
@pytest.mark.parametrize("counts", [[1], [3], [2, 1]], ids=str)
def test_a_step_on_chats_is_that_of_one_process_on_the_tokens_that_trl_marks(tmp_path, counts):
    """`counts` are each host's ranks. Only several hosts partition the model."""
    options = chat_model(tmp_path, "phi3")
    chats = [[*QUESTION, ANSWER | {"content": "fox " * n}] * (1 + n % 2) for n in range(5)]
    write_chats(tmp_path, chats)
    command = ["train", *options, "--steps", 1, "--output", tmp_path / "out"]
    if len(counts) == 1:
        result = shoal(*command, "-n", *counts)
        assert result.returncode == 0, result.stderr
    else:
        command = [*SHOAL, *command, "--hosts", 2, "--rendezvous", FIRST]
        printed(on_hosts(*((host, [*command, "-n", n], {}) for host, n in enumerate(counts))))

    marked = AutoTokenizer.from_pretrained(tmp_path, pad_token="<end>").apply_chat_template(
        chats,
        chat_template=templates.twin("phi3"),
        return_assistant_tokens_mask=True,
        padding=True,
        return_tensors="pt",
    )
    labels = marked["input_ids"].where(marked["assistant_masks"].bool(), -100)
    reference = AutoModelForCausalLM.from_pretrained(tmp_path)
    (loss := reference(marked["input_ids"], labels=labels).loss).backward()
    norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 1)
    (line,) = metrics(tmp_path / "out")
    assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)


@pytest.mark.parametrize(
    ("words", "options", "remedy"),
    [(9, ["--seq-len", 32], "Raise --seq-len"), (40, [], "takes no more")],
)
def test_a_conversation_that_does_not_fit_is_refused(tmp_path, words, options, remedy):
    options = [*options, *chat_model(tmp_path, "phi3"), "--output", tmp_path / "out"]
    chats = [[*QUESTION, ANSWER], [*QUESTION, ANSWER | {"content": "fox " * words}]]
    write_chats(tmp_path, chats)
    said = refusal(*options)
    assert "chats.jsonl:2: " in said and remedy in said and "--truncate" in said


def refusal(*arguments):
    code, said = in_process("train", *arguments)
    assert code
    return said


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--data", "nowhere.txt"], "Cannot read the data file nowhere.txt"),
        (["--model", "./nowhere"], "is not a folder"),
        (["--seq-len", 129], "takes 128 tokens at most"),
        (["--batch-size", 0], "Invalid value"),
        (["--lr", "nan"], "Invalid value"),
        (["--timeout", 0], "timeout must be"),
        (["--text-field", "body"], "none was given"),
        (["--eval-every", 1, "--eval-samples", 0], "nothing to evaluate"),
        (["--steps", 1, "--epochs", 1], "not both"),
        (["--eval-samples", 10**6], "leaves nothing to train on"),
    ],
)
def test_bad_options(model, tmp_path, options, words):
    output = tmp_path / "out"
    assert words in refusal("--model", model, "--seq-len", 32, "--output", output, *options)
    assert not output.exists()


def enlarge(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 10**10}))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: (folder / "config.json").unlink(), "Cannot load"),
        (lambda folder: (folder / "model.safetensors").unlink(), "safetensors weights"),
        (enlarge, "too large for this host"),
    ],
)
def test_bad_models(model, tmp_path, damage, words):
    damage(copy := shutil.copytree(model, tmp_path / "model"))
    assert words in refusal("--model", copy, "--seq-len", 32, "--output", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_bad_outputs(model, tmp_path):
    start = ["--model", model, "--seq-len", 32, "--output"]
    assert "itself" in refusal(*start, model)
    foreign = shutil.copytree(model, tmp_path / "foreign")
    (foreign / "metrics.jsonl").write_text("{}")
    assert "did not write" in refusal(*start, foreign)
    assert "it is a file" in refusal(*start, model / "config.json")
    with Output(tmp_path).leased(0):
        assert "Another run" in refusal(*start, tmp_path)


@pytest.mark.slow
def test_a_deepspeed_config_decides_what_it_gives_and_options_fill_the_rest(model, tmp_path):
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": 2,
        "bf16": {"enabled": True},
        "optimizer": {"type": "Lamb", "params": {"lr": "auto"}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 2}},
        "steps_per_print": 1,
        "zero_optimization": {"stage": 3, "mics_shard_size": 1},
    }
    (path := tmp_path / "ds.json").write_text(json.dumps(config))
    start = ["--model", model, "--config", path, "--seq-len", 32, "--output", tmp_path / "out"]
    assert "bf16.enabled is true, and --precision" in refusal(*start, "--precision", "fp32")
    assert "Leave out --schedule" in refusal(*start, "--schedule", "linear")
    assert "must be a multiple of" in refusal(*start, "--batch-size", 6, "-n", 2)
    assert "makes 4 replicas of 4 ranks" in refusal(*start, "--replicas", 2, "-n", 4)
    result = shoal("train", *start, "--steps", 4, "--lr", 0.25, "-n", 2)
    assert result.returncode == 0 and result.stderr.count("steps_per_print") == 1
    assert [line["lr"] for line in metrics(tmp_path / "out")] == [0, 0, 0.25, 0.25]
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "bfloat16"
