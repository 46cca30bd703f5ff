"""The files that are written from versions.toml."""

import shutil

import pytest

from tests.support import ROOT
from tools.generate.files import find_changes
from tools.generate.versions import Invalid, read_versions

BUILD = '{ cuda = "12.8", nccl = "2.28.9"'


@pytest.fixture
def edit(tmp_path):
    for name in ("src/shoal/diagnostics/doctor", ".github", "easybuild"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("versions.toml", "pyproject.toml", "src/shoal/__init__.py"):
        shutil.copy(ROOT / name, tmp_path / name)

    def replace(name, old, new):
        text = (tmp_path / name).read_text()
        assert old in text
        (tmp_path / name).write_text(text.replace(old, new, 1))

    return replace


def test_a_change_on_either_side_makes_a_file_stale(edit, tmp_path):
    assert find_changes(tmp_path) == {}
    edit(".github/workflows/gate.yml", "90", "91")
    edit("versions.toml", '"2.12.1"', '"2.12.2"')
    edit("src/shoal/__init__.py", '__version__ = "', '__version__ = "9')
    changes = {path.name[:7]: text for path, text in find_changes(tmp_path).items()}
    assert changes.keys() == {"gate.ym", "gpu.yml", "tests.y", "wheels.", "Shoal-0", "Shoal-9"}
    assert changes["Shoal-0"] is None and '"torch": "2.12.2"' in changes["tests.y"]


def test_a_library_may_differ_between_cuda_builds_only_for_a_reason(edit, tmp_path):
    edit("versions.toml", BUILD, BUILD.replace("28.9", "27.5"))
    with pytest.raises(Invalid, match=r"nccl 2\.27\.5 for CUDA 12\.8, 2\.28\.9 for CUDA 13\.0"):
        read_versions(tmp_path)
    edit(
        "versions.toml",
        'version = "2.11.0"',
        'version = "2.11.0"\nreasons = { nccl = "None later." }',
    )
    assert read_versions(tmp_path)
    edit("versions.toml", "2.27.5", "2.28.9")
    with pytest.raises(Invalid, match="which does not differ"):
        read_versions(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"3.11", ', "", "pyproject.toml must have"),
        ('"2.12.1"', '"2.9.1"', "oldest first"),
        ('cuda = "12.8.0"', 'cuda = "12.6.0"', "one of the listed builds"),
        ("nvshmem = ", "nvshem = ", "lacks an entry"),
        ("[[torch]]", "[[torch]", "Cannot read"),
    ],
)
def test_what_does_not_fit_together_is_refused(edit, tmp_path, old, new, words):
    edit("versions.toml", old, new)
    with pytest.raises(Invalid, match=words):
        read_versions(tmp_path)
