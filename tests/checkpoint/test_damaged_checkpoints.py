"""A checkpoint that is not as it was saved is an error on every rank, and changes nothing."""

import os
import random
import resource
import shutil

import pytest
import torch

import shoal
from shoal import CheckpointError
from shoal.checkpoint.format.commit import remove_checkpoints
from shoal.checkpoint.load import loader
from shoal.checkpoint.readers import open_checkpoint
from tests.support import ranks, saves, toys

FILE, MANIFEST = "rank-00001.safetensors", "manifest.json"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    return folder, saves.write(folder, steps=2)


def refusals(folders, size=3):
    """What loading each folder says. The run then continues as if it had not tried."""

    def work(rank):
        (model, engine), (reference_model, reference) = saves.start(seed=1), saves.start(seed=1)
        saves.step(model, engine), saves.step(reference_model, reference)
        peak, messages = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, []
        for folder in folders:
            with pytest.raises(CheckpointError) as raised:
                engine.load(folder)
            messages.append(str(raised.value))
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < peak + 100_000  # In kB.
        assert saves.step(model, engine) == saves.step(reference_model, reference)
        toys.assert_same_tensors(engine.state_dict(), reference.state_dict())
        return messages

    return list(zip(*ranks.run(work, size), strict=True))


def damaged_copies(original, tmp_path, damages):
    folders = [shutil.copytree(original[0], tmp_path / str(n)) for n in range(len(damages))]
    for folder, damage in zip(folders, damages, strict=True):
        damage(saves.latest(folder))
    return folders


def replace_with(make):
    return lambda path: (path.unlink(), make(path))


def edit(old, new):
    return lambda path: path.write_bytes(path.read_bytes().replace(old, new, 1))


DAMAGES = [
    (FILE, lambda path: path.unlink(), "is missing"),
    (FILE, lambda path: os.truncate(path, path.stat().st_size - 1), "has been cut short"),
    (FILE, lambda path: os.truncate(path, 0), "has been cut short"),
    (FILE, lambda path: os.truncate(path, path.stat().st_size + 1), "has grown"),
    (FILE, lambda path: saves.flip_byte(path, 20), "has been altered"),
    (FILE, lambda path: saves.flip_byte(path, 60_000), "has been altered"),
    (FILE, lambda path: saves.flip_byte(path, -1), "has been altered"),
    (FILE, lambda path: shutil.copy(next(path.parents[1].glob(f"*.1/{FILE}")), path), "has been"),
    (FILE, replace_with(os.mkfifo), "is not a regular file"),
    (FILE, replace_with(lambda path: path.symlink_to("/dev/zero")), "is not a regular file"),
    (MANIFEST, lambda path: path.unlink(), "is missing"),
    (MANIFEST, lambda path: os.truncate(path, 0), "has been altered or cut short"),
    (MANIFEST, lambda path: os.truncate(path, 999), "has been altered or cut short"),
    (MANIFEST, lambda path: os.truncate(path, 1 << 40), "has more than"),
    (MANIFEST, edit(b'"step":2', b'"step":3'), "has been altered"),
    (MANIFEST, edit(b'"version":', b'"version":999,"new":'), "has format version 999"),
]


@pytest.mark.medium
def test_every_rank_names_the_file_and_how_to_ask_for_an_older_step(original, tmp_path, placement):
    damages = [lambda save, name=name, act=act: act(save / name) for name, act, _ in DAMAGES]
    folders = damaged_copies(original, tmp_path, damages)
    for folder, (name, _, words), said in zip(folders, DAMAGES, refusals(folders), strict=True):
        for message in said:
            assert f"{saves.latest(folder) / name} {words}" in message
            assert "pass step=1 to load()" in message
    saves.assert_resumes(folders[0], original[1], 1, step=1)


def test_a_checkpoint_that_its_job_removes_under_a_reader_is_not_called_damaged(original, tmp_path):
    folder = shutil.copytree(original[0], tmp_path / "run")
    with open_checkpoint(saves.latest(folder)) as checkpoint:
        remove_checkpoints(folder)
        with pytest.raises(CheckpointError, match="was removed while it was being read"):
            checkpoint.check_files(0, 1)


def test_no_byte_of_any_file_can_change_unnoticed(original, tmp_path):
    generator, files = random.Random(0), sorted(saves.latest(original[0]).iterdir())
    places = [(f.name, generator.randrange(f.stat().st_size)) for f in files for _ in range(15)]
    places += [(MANIFEST, at) for at in range(0, 62, 4)]
    damages = [lambda save, n=name, at=at: saves.flip_byte(save / n, at) for name, at in places]
    folders = damaged_copies(original, tmp_path, damages)
    for (name, _), said in zip(places, refusals(folders, size=2), strict=True):
        assert all(name in message for message in said)


@pytest.mark.parametrize("megabytes", [1, 8, 16, 19])
def test_every_block_of_a_large_tensor_is_checked_before_any_is_copied(tmp_path, megabytes):
    def large():
        model = toys.Net()
        model.table = torch.nn.Parameter(torch.randn(5 << 20))
        return model

    def work(rank):
        saves.start(large)[1].save(tmp_path)
        saves.flip_byte(
            saves.latest(tmp_path) / "rank-00000.safetensors", megabytes << 20 | 900_000
        )
        _, engine = saves.start(large, seed=1)
        before = engine.state_dict()
        with pytest.raises(CheckpointError, match="'model/table', do not match"):
            engine.load(tmp_path)
        toys.assert_same_tensors(engine.state_dict(), before)

    ranks.run(work, 1, threads=2)


KEY = "model/embedding.weight"


def in_piece(**changes):
    return lambda manifest: manifest["tensors"][KEY]["pieces"][0].update(changes)


def huge_extra(shape, **piece):
    def forge(manifest):
        pieces = [manifest["tensors"][KEY]["pieces"][0] | piece] if piece else []
        manifest["tensors"]["huge"] = {"dtype": "uint8", "shape": shape, "pieces": pieces}
        manifest["extra"] = {"$tensor": "huge"}
        if piece:
            manifest["files"][0]["size"] = 1 << 50

    return forge


def nested(manifest):
    for _ in range(900):
        manifest["extra"] = [manifest["extra"]]


FORGERIES = [
    *(in_piece(file=file) for file in ("../../secret", "/etc/passwd", -1, 7, 0.5, True, None)),
    *(in_piece(offset=offset) for offset in (-8, 1 << 61, 1 << 80, "0")),
    in_piece(start=1),
    in_piece(count=1 << 50),
    in_piece(checksums=""),
    in_piece(box=[[0, 0], [1 << 40, 48]]),
    huge_extra([1 << 45]),
    huge_extra([1 << 40, 1 << 40, 0]),
    huge_extra([1] * 10_000),
    huge_extra([1 << 34], offset=1 << 30, start=0, count=1 << 34, checksums="0" * (16 << 14)),
    lambda manifest: manifest["tensors"].update(again=manifest["tensors"][KEY]),
    lambda manifest: manifest["tensors"][KEY].update(dtype="load"),
    lambda manifest: manifest["files"][0].update(header=[1 << 50, ""]),
    lambda manifest: manifest.update(extra={"$numpy": ["O", [1], "AAAAAAAAAAA="]}),
    lambda manifest: manifest.update(extra={"$numpy": ["U999999999", [1 << 30], ""]}),
    lambda manifest: manifest.update(extra={"$call": "os.system"}),
    lambda manifest: manifest.update(extra={"$device": "nowhere"}),
    lambda manifest: manifest["position"].update(sample=-1),
    lambda manifest: manifest["generators"][0].update(cpu={"$tensor": KEY}),
    lambda manifest: manifest["optimizers"][0]["groups"][0].update(settings=[]),
    lambda manifest: manifest["optimizers"][0].update(shared=3),
    lambda manifest: manifest["optimizer_state"]["embedding.weight"].update(step="x"),
    lambda manifest: manifest["optimizer_state"]["embedding.weight"].update(exp_avg=1),
    nested,
    *(lambda manifest, f=field: manifest.pop(f) for field in ("step", "tensors", "files")),
]


def test_a_forged_manifest_reads_nothing_else_and_allocates_little(original, tmp_path):
    damages = [lambda save, forge=forge: saves.rewrite_manifest(save, forge) for forge in FORGERIES]
    folders = damaged_copies(original, tmp_path, damages)
    for number, (folder, said) in enumerate(zip(folders, refusals(folders, 2), strict=True)):
        assert all(str(saves.latest(folder)) in message for message in said), (number, said)


def test_a_file_that_changes_between_the_check_and_the_copy_stops_training(original, tmp_path):
    folder = shutil.copytree(original[0], tmp_path / "run")

    def work(rank):
        model, engine = saves.start(seed=1)
        copy = loader._LoadPlan.copy

        def too_late(plan):
            if rank == 1:
                with open(saves.latest(folder) / FILE, "r+b") as file:
                    file.write(bytes(100_000))
            copy(plan)

        loader._LoadPlan.copy = too_late
        with pytest.raises(CheckpointError, match=r"(?s)has been altered.*only a part"):
            engine.load(folder)
        with pytest.raises(shoal.ShoalError, match="a load failed halfway"):
            engine.step()
        engine.load(folder, step=1)
        saves.step(model, engine)
        toys.assert_same_tensors(engine.state_dict(), original[1][2])

    ranks.run(work, 2)
