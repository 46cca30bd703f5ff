"""`shoal train`, on a toy model."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

from shoal.recipes.train.output import Output
from tests.support import ROOT, recipes, saves, small_models, templates, toys
from tests.support.commands import SHOAL, in_process, on_hosts, printed, shoal
from tests.support.namespaces import FIRST
from tests.support.recipes import (
    ANSWER,
    QUESTION,
    TEXT,
    chat_model,
    metrics,
    refusal,
    reply_of,
    save_model,
    write_chats,
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("model"))
    (folder / "generation_config.json").write_text('{"temperature": 0.6}')  # Without do_sample.
    (folder.parent / "fox.txt").write_text(TEXT)
    return folder


def usual(model, output):
    sizes = ["--seq-len", 32, "--steps", 12, "--lr", 0.01, "--threads", 1]
    return ["--model", model, "--output", output, *sizes]


def train(model, output, *options):
    return shoal("train", *usual(model, output), *options)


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
    assert (trained / "loss.png").read_bytes().startswith(b"\x89PNG")
    generation = json.loads((trained / "generation_config.json").read_text())
    assert (generation["temperature"], generation["eos_token_id"]) == (0.6, [0])
    board = EventAccumulator(str(next(trained.glob("tensorboard/*")))).Reload()
    assert [e.value for e in board.Scalars("loss")] == pytest.approx([x["loss"] for x in lines])


@pytest.mark.slow
def test_other_ranks_give_the_same_model_even_under_a_profile(model, trained, tmp_path):
    options = ["--data", model.parent / "fox.txt", "-n", 3, "--profile"]
    assert "is the slowest" in recipes.train(*usual(model, tmp_path), *options)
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
    said = recipes.train(*usual(model, output), *data, *options)
    assert "1 row as text and 1 row as messages" in said and "it gets a plain one" in said
    assert loss_of(trained) + 0.3 < loss_of(output) < loss_of(model) - 0.1
    assert metrics(output) != metrics(trained) and not list(output.glob("*unfinished*"))
    assert (output / "adapter/adapter_model.safetensors").exists()
    assert AutoTokenizer.from_pretrained(output).chat_template


@pytest.mark.exhaustive
@pytest.mark.sweep
@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        ["--lora-rank", 4, "--quantize", "nf4"],
        ["--offload", "all-disk", "--sequence-chunk", 8, "--optimizer-state", "8bit"],
    ],
    ids=str,
)
def test_a_run_in_little_memory_resumes_and_exports(options, tmp_path):
    model, outputs = tmp_path / "model", [tmp_path / "whole", tmp_path / "resumed"]
    small_models.llama(vocabulary=257).save_pretrained(model)
    small_models.byte_tokenizer().save_pretrained(model)
    (tmp_path / "fox.txt").write_text(TEXT)
    options = [*options, "--data", tmp_path / "fox.txt", "--save-every", 4, "-n", 2]
    recipes.train(*usual(model, outputs[0]), *options)
    assert recipes.attempt(*usual(model, outputs[1]), *options, killed_at=6).code
    assert "Resuming from step 4" in recipes.train(*usual(model, outputs[1]), *options)
    toys.assert_same_tensors(*(load_file(each / "model.safetensors") for each in outputs))
    assert loss_of(outputs[0]) < loss_of(model) - 0.1
    assert (outputs[0] / "adapter").exists() == ("--quantize" in options)


@pytest.mark.slow
def test_a_failed_run_leaves_the_earlier_result(model, trained, tmp_path):
    output = shutil.copytree(trained, tmp_path / "out")
    before = contents(output)
    result = train(model, output, "--lr", 1e30, "-n", 2, "--eval-samples", 0)
    assert result.returncode == 1 and result.stderr.count("Training diverged") == 1
    assert "Traceback" not in result.stderr
    assert before.items() <= contents(output).items()


@pytest.mark.exhaustive
@pytest.mark.slow
def test_the_saved_model_stops_where_it_was_taught_to(tmp_path):
    options = [*chat_model(tmp_path, "glm4moe"), "--steps", 60, "-n", 1]
    recipes.train(*options, "--output", output := tmp_path / "out")
    assert reply_of(output) == "\n<think></think>\nfox<|user|>"
    result = shoal("generate", "--model", output, "--chat", "Who?", "--max-new-tokens", 40)
    assert result.stdout.split() == ["fox"]


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.slow
@pytest.mark.parametrize("counts", [[1], [3], [2, 1]], ids=str)
def test_a_step_on_chats_is_that_of_one_process_on_the_tokens_that_trl_marks(tmp_path, counts):
    """`counts` are each host's ranks. Only several hosts partition the model."""
    options = chat_model(tmp_path, "phi3")
    chats = [[*QUESTION, ANSWER | {"content": "fox " * n}] * (1 + n % 2) for n in range(5)]
    write_chats(tmp_path, chats)
    command = ["train", *options, "--steps", 1, "--output", tmp_path / "out"]
    if len(counts) == 1:
        recipes.train(*command[1:], "-n", *counts)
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
        (["--keep-best", "--eval-samples", 0], "nothing to evaluate"),
        (["--from-scratch", "--lora-rank", 2], "not both"),
        (["--quantize", "nf4"], "needs --lora-rank"),
        (["--beta", 0.5], "--beta is for --objective dpo or grpo"),
        (["--objective", "dpo"], "needs --data"),
        (["--mix", 1, 2], "--mix has 2 weights"),
        (["--layout", "preference", "--objective", "sft"], "takes no --layout preference"),
        (["--layout", "alpaca"], "No row has --layout alpaca"),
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
        assert "Another run" in in_process("train", *start, tmp_path)[1]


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
    assert recipes.train(*start, "--steps", 4, "--lr", 0.25, "-n", 2).count("steps_per_print") == 1
    assert [line["lr"] for line in metrics(tmp_path / "out")] == [0, 0, 0.25, 0.25]
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "bfloat16"
    assert "4 steps" in recipes.train(
        "--recipe", tmp_path / "out/recipe.yaml", "-n", 2, "--preview"
    )


def weights(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.slow
def test_the_recipe_beside_a_result_repeats_it(trained, tmp_path):
    recipes.train("--recipe", trained / "recipe.yaml", "--output", tmp_path, "-n", 1)
    toys.assert_same_tensors(weights(tmp_path), weights(trained))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_command_line_overrides_a_recipe(model, tmp_path, encoding):
    (tmp_path / "a.csv").write_text("no,b\nWho?,fox\n")
    text = f"model: {model}\nlr: 1e-4\nepochs: 3\n--seq_len: 64\nsteps:\npack: no\nranks: 1\n"
    text += f"data: {tmp_path}/a.csv\ncolumns:\n\tprompt: no\n\tcompletion: b\n"
    (recipe := tmp_path / "a.yaml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    said = recipes.train("--recipe", recipe, "--preview")
    assert "on 1 rank: 3 steps" in said and "Who?⟦fox<end>⟧" in said
    assert "(1 without a chat template)" in said
    recipe.write_text(text + "keep-best: true")
    overrides = ["--steps", 5, "--no-keep-best"]
    assert ": 5 steps" in recipes.train("--recipe", recipe, "--preview", *overrides)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "seed: 1\nbatchsize: 2",
            "a.yaml:2: `shoal train` has no option 'batchsize'. Did you mean",
        ),
        ("lr: 1\nlr: 2", "a.yaml:2: lr is given twice"),
        ("lr: [1, 2]", "a.yaml:1: lr takes one value"),
        ("lr: !!python/object/apply:os.getpid []", "lr takes one value"),
        ("data: &a [*a]", "data takes a value, or a list"),
        ("lr: fast", "a.yaml:1: lr: "),
        ("seed: 1\nlr: 'a", "a.yaml:2: this is not valid YAML"),
        ("", "a line for each option"),
        ("[" * 5000, "nests too deeply"),
        ("#" * 1_000_001, "limit of 1,000 kB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_recipe(model, tmp_path, text, words):
    (tmp_path / "a.yaml").write_text(text)
    assert words in refusal("--model", model, "--recipe", tmp_path / "a.yaml")


def test_a_preview_shows_the_trained_tokens_and_needs_no_weights(tmp_path):
    options = chat_model(tmp_path, "phi3")
    (tmp_path / "model.safetensors").unlink()
    write_chats(tmp_path, [[*QUESTION, ANSWER | {"content": "fox\x1b[2J[red]"}]])
    said = recipes.train(*options, "--preview", "--output", tmp_path / "out")
    assert "Who?<|end|>\n<|assistant|>\n⟦fox\\x1b[2J[red]<|end|>\n<end>⟧" in said
    assert "Read " in said and "1 row as messages" in said and "longest 25." in said
    assert "Estimated time: 0:00:0" in said and "Estimated memory: " in said
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("rows", "options", "words"),
    [
        ([{"text": " "}], [], "no text to train on"),
        ([{"prompt": "a" * 40, "completion": "b"}], ["--truncate"], "in its first 32 tokens"),
        ([{"input_ids": [1, 2], "labels": [-100, -100]}], [], "a.jsonl:1: no token after"),
        ([{"text": "a"}, {"input_ids": [1, 257]}], [], "a.jsonl:2 has token 257"),
        ([{"text": "a"}], ["--columns", "prompt=b"], "prompt=b has no effect"),
        ([{"text": "a"}], ["--columns", "question=b"], "'question' is no such name"),
        ([{"messages": [*QUESTION, ANSWER], "chosen": "a", "rejected": "b"}], [], "--layout pref"),
    ],
)
def test_bad_data_is_refused_before_the_weights_are_needed(model, tmp_path, rows, options, words):
    copy = shutil.copytree(
        model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    data = recipes.write_lines(tmp_path / "a.jsonl", rows)
    assert words in refusal(*usual(copy, tmp_path / "out"), "--data", data, *options)


def test_what_is_truncated_or_skipped_is_counted(model, tmp_path):
    rows = [{"prompt": "ab", "completion": "c" * 40}, {"prompt": "ab"}, {"text": 5}]
    data = recipes.write_lines(tmp_path / "a.jsonl", rows)
    (empty := tmp_path / "b.csv").touch()
    options = [*usual(model, tmp_path), "--data", data, empty, "--truncate", "--preview"]
    assert "a.jsonl:2: " in (said := refusal(*options)) and "--skip-bad-rows" in said
    said = recipes.train(*options, "--skip-bad-rows")
    assert f"no text to train on in '{empty}'" in said
    assert "left out 2 bad rows" in said and "a.jsonl:3: " in said
    assert "cut 1 row at 32 tokens, which drops 11 tokens" in said and f"ab⟦{'c' * 30}⟧" in said


@pytest.mark.slow
def test_pretraining_needs_only_a_config_and_gives_the_same_bits_on_any_ranks(model, tmp_path):
    config = shutil.copy(model / "config.json", tmp_path / "small.json")
    options = ["--from-scratch", "--tokenizer", model, "--data", model.parent / "fox.txt"]
    for size in (1, 2):
        recipes.train(*usual(config, tmp_path / str(size)), *options, "-n", size)
    toys.assert_same_tensors(weights(tmp_path / "1"), weights(tmp_path / "2"))
    first = metrics(tmp_path / "1")[0]
    assert first["initial_eval_loss"] == pytest.approx(math.log(257), abs=0.1)
    assert loss_of(tmp_path / "1") < first["initial_eval_loss"] - 1


@pytest.mark.slow
def test_the_best_step_is_kept_through_a_kill(model, tmp_path):
    """Training on foxes helps with the other text at first, and then harms."""
    (other := tmp_path / "other.txt").write_text("a lazy brown cat sleeps under Zoe's table, 42!")
    options = ["--data", model.parent / "fox.txt", "--eval-data", other, "--eval-every", 2]
    options += ["--schedule", "constant", "--warmup-steps", 0, "--steps", 40]
    command = [
        *usual(model, output := tmp_path / "out"),
        *options,
        "--keep-best",
        "--save-every",
        5,
    ]
    assert recipes.attempt(*command, "-n", 2, killed_at=37).code
    said = recipes.train(*command, "-n", 1)
    best = min((x for x in metrics(output) if "eval_loss" in x), key=lambda x: x["eval_loss"])[
        "step"
    ]
    assert best < 35 and f"Keeping step {best}," in said and "Resuming from step 35" in said
    recipes.train(*usual(model, tmp_path / "short"), *options, "--steps", best, "-n", 1)
    toys.assert_same_tensors(weights(output), weights(tmp_path / "short"))
    assert not list(output.glob("*checkpoint*"))


@pytest.mark.exhaustive
@pytest.mark.slow
def test_shoal_generate_opens_an_adapter_and_takes_a_system_prompt(tmp_path):
    """The model has no chat template, so only the adapter's folder has one."""
    torch.manual_seed(0)
    small_models.llama(257, initializer_range=0.2).save_pretrained(tmp_path)
    small_models.byte_tokenizer().save_pretrained(tmp_path)
    rows = [{"system": s, "instruction": "Who?", "output": s * 2} for s in ("x", "y")]
    options = ["--data", recipes.write_lines(tmp_path / "a.jsonl", rows), "--lora-rank", 8]
    options += ["--model", tmp_path, "--output", tmp_path / "out", "--steps", 80, "--lr", 0.02]
    recipes.train(*options, "-n", 1)
    adapter = ["--model", tmp_path / "out/adapter", "--max-new-tokens", 20]
    result = shoal("generate", *adapter, "--system", "y", "-n", 2, "Who?")
    assert result.stdout == "yy\n", result.stderr
    (tmp_path / "out/adapter/adapter_model.safetensors").unlink()
    assert "pickled weights are never loaded" in in_process("generate", *adapter, "Who?")[1]


@pytest.mark.slow
def test_a_run_that_an_earlier_release_began_goes_on_with_its_samples(tmp_path):
    """It joined texts into samples of one length. `finished.safetensors` is its own result."""
    folder = shutil.copytree(ROOT / "tests/saved/joined-texts", tmp_path / "run")

    def move(manifest):
        text = json.dumps(manifest).replace("/MODEL", str(folder))
        manifest.update(json.loads(text))

    saves.rewrite_manifest(saves.latest(folder / "out/checkpoints"), move)
    options = ["--model", folder, "--data", folder / "data.jsonl", "--output", folder / "out"]
    options += ["--seq-len", 32, "--epochs", 2, "--batch-size", 4, "--lr", 0.01, "-n", 2]
    assert "Resuming from step 5" in recipes.train(*options)
    finished = load_file(folder / "finished.safetensors")
    torch.testing.assert_close(weights(folder / "out"), finished, rtol=0, atol=1e-5)
