"""NVIDIA's products that torch uses, and where each one's file keeps its version."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass

from shoal.diagnostics.doctor.elf import Library, Unreadable

Version = tuple[int, ...]

_COMPILER = rb"Cuda compilation tools, release [0-9.]+, V([0-9.]+)"
# On x86-64, a move of a 24-bit constant into a register, or to where one points.
_MOVE = re.compile(rb"(?=(?:[\xb8-\xbf]|\xc7(?:[\0-\7]|\x04\x24|[\x40-\x47].))(...\0))", re.S)


@dataclass(frozen=True)
class Component:
    name: str
    stem: str  # Its file is lib<stem>.so.N.
    wheel: str  # Without a suffix such as -cu13.
    prefix: str  # Of its symbols.
    text: bytes = b""  # A pattern for the version among its texts.
    function: str = ""  # One that returns the version as a constant.
    major_unit: int = 1000  # What a major version is worth in that constant.
    witness: str = ""  # The library beside it that has that function, if it only passes it on.

    def is_file(self, name: str) -> bool:
        return bool(re.match(rf"lib{self.stem}(-[0-9a-f]{{8}})?\.so(\.|$)", name))

    def is_wheel(self, name: str) -> bool:
        return re.sub(r"-cu\d+$", "", name) == self.wheel


NCCL = Component("NCCL", "nccl", "nvidia-nccl", "nccl", rb"NCCL version ([0-9.]+)\+cuda")
NVSHMEM = Component("NVSHMEM", "nvshmem_host", "nvidia-nvshmem", "nvshmem", rb"NVSHMEM v([0-9.]+)")
CUDNN = Component(
    "cuDNN", "cudnn", "nvidia-cudnn", "cudnn", b"", "cudnnGetVersion", 10000, "cudnn_graph"
)
RUNTIME = Component("CUDA runtime", "cudart", "nvidia-cuda-runtime", "cuda")
COMPONENTS = [
    NCCL,
    NVSHMEM,
    CUDNN,
    RUNTIME,
    Component(
        "cuBLAS", "cublas", "nvidia-cublas", "cublas", b"", "cublasLtGetVersion", 10000, "cublasLt"
    ),
    Component(
        "cuBLASLt", "cublasLt", "nvidia-cublas", "cublasLt", b"", "cublasLtGetVersion", 10000
    ),
    Component("cuFFT", "cufft", "nvidia-cufft", "cufft", b"", "cufftGetVersion"),
    Component("cuRAND", "curand", "nvidia-curand", "curand", b"", "curandGetVersion"),
    Component("cuSOLVER", "cusolver", "nvidia-cusolver", "cusolver", b"", "cusolverGetVersion"),
    Component("cuSPARSE", "cusparse", "nvidia-cusparse", "cusparse", b"", "cusparseGetVersion"),
    Component(
        "cuSPARSELt", "cusparseLt", "nvidia-cusparselt", "cusparseLt", b"", "cusparseLtGetVersion"
    ),
    Component("nvJitLink", "nvJitLink", "nvidia-nvjitlink", "nvJitLink", _COMPILER),
    Component("NVRTC", "nvrtc", "nvidia-cuda-nvrtc", "nvrtc", _COMPILER),
    Component("CUPTI", "cupti", "nvidia-cuda-cupti", "cupti"),
    Component("cuFile", "cufile", "nvidia-cufile", "cuFile"),
]


def component_of_file(name: str) -> Component | None:
    return next((each for each in COMPONENTS if each.is_file(name)), None)


def component_of_symbol(symbol: str) -> Component | None:
    matches = [each for each in COMPONENTS if symbol.lstrip("_").startswith(each.prefix)]
    return max(matches, key=lambda each: len(each.prefix), default=None)


def parse_version(text: str) -> Version:
    """Its leading numbers."""
    match = re.match(r"[0-9]{1,9}(\.[0-9]{1,9})*", text)
    return tuple(map(int, match[0].split("."))) if match else ()


def show_version(version: Version) -> str:
    return ".".join(map(str, version))


def is_older(one: Version, other: Version) -> bool:
    """As far as both go: a file that says 13.1.1 is not older than the wheel 13.1.1.3."""
    return one[: len(other)] < other[: len(one)]


def version_inside(component: Component, library: Library) -> Version:
    with suppress(Unreadable):
        if component.text and (match := re.search(component.text, library.constants())):
            return parse_version(match[1].decode())
        if component.function:
            return _version_in_code(component, library)
    return ()


def version_in_name(library: Library) -> Version:
    """As in libcublas.so.12.4.5.8, to which a system's libcublas.so.12 is a link."""
    return parse_version(os.path.realpath(library.path).rpartition(".so.")[2])


def cuda_of(component: Component, library: Library) -> int | None:
    """The major version of CUDA that the file was built for, where it tells."""
    if component is NCCL:
        with suppress(Unreadable):
            match = re.search(rb"NCCL version [0-9.]+\+cuda([0-9]{1,3})", library.constants())
            return int(match[1]) if match else None
    if component.stem in ("cudart", "cublas", "cublasLt", "nvJitLink", "nvrtc", "cupti"):
        return next(iter(parse_version(library.soname.rpartition(".so.")[2])), None)
    return None


def _version_in_code(component: Component, library: Library) -> Version:
    """The one constant in the function that starts with the major version of the file's name."""
    suffix = library.soname.rpartition(".so.")[2]
    code = library.definition(component.function)
    if (
        component.witness
        and (beside := library.path.with_name(f"lib{component.witness}.so.{suffix}")).exists()
    ):
        code = Library(beside).definition(component.function)
    constants = {int.from_bytes(found, "little") for found in _MOVE.findall(code)}
    versions = {
        (number // unit, number % unit // 100, number % 100)
        for number in constants
        for unit in [component.major_unit]
        if number >= 100 and (number // unit,) == parse_version(suffix)[:1]
    }
    return versions.pop() if len(versions) == 1 and library.machine == "EM_X86_64" else ()
