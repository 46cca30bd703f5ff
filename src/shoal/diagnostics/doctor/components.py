"""The NVIDIA *components* that torch uses, such as NCCL, and how to read each one's version."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass

from shoal.diagnostics.doctor.elf import Library, UnreadableLibrary

Version = tuple[int, ...]

_COMPILER_VERSION = rb"Cuda compilation tools, release [0-9.]+, V([0-9.]+)"
# An x86-64 `mov` of a 24-bit constant into a register, or into the memory that one points to.
_MOV = re.compile(rb"(?=(?:[\xb8-\xbf]|\xc7(?:[\0-\7]|\x04\x24|[\x40-\x47].))(...\0))", re.S)


@dataclass(frozen=True)
class Component:
    name: str
    stem: str  # Its file is lib<stem>.so.N.
    wheel: str  # Without a suffix such as -cu13.
    function: str = ""  # A function that returns the version as a constant.
    major_unit: int = 1000  # What one major version adds to that constant.
    backend: str = ""  # The stem of the library that implements the function, if another does.
    pattern: bytes = b""  # Matches the version in the file's strings.
    prefix: str = ""  # Of its symbols, if that is not the stem.

    def is_file(self, name: str) -> bool:
        return bool(re.match(rf"lib{self.stem}(-[0-9a-f]{{8}})?\.so(\.|$)", name))

    def is_wheel(self, name: str) -> bool:
        return re.sub(r"-cu\d+$", "", name) == self.wheel


NCCL = Component("NCCL", "nccl", "nvidia-nccl", pattern=rb"NCCL version ([0-9.]+)\+cuda")
NVSHMEM = Component(
    "NVSHMEM", "nvshmem_host", "nvidia-nvshmem", pattern=rb"NVSHMEM v([0-9.]+)", prefix="nvshmem"
)
CUDNN = Component("cuDNN", "cudnn", "nvidia-cudnn", "cudnnGetVersion", 10000, "cudnn_graph")
RUNTIME = Component("CUDA runtime", "cudart", "nvidia-cuda-runtime", prefix="cuda")
COMPONENTS = [
    NCCL,
    NVSHMEM,
    CUDNN,
    RUNTIME,
    Component("cuBLAS", "cublas", "nvidia-cublas", "cublasLtGetVersion", 10000, "cublasLt"),
    Component("cuBLASLt", "cublasLt", "nvidia-cublas", "cublasLtGetVersion", 10000),
    Component("cuFFT", "cufft", "nvidia-cufft", "cufftGetVersion"),
    Component("cuRAND", "curand", "nvidia-curand", "curandGetVersion"),
    Component("cuSOLVER", "cusolver", "nvidia-cusolver", "cusolverGetVersion"),
    Component("cuSPARSE", "cusparse", "nvidia-cusparse", "cusparseGetVersion"),
    Component("cuSPARSELt", "cusparseLt", "nvidia-cusparselt", "cusparseLtGetVersion"),
    Component("nvJitLink", "nvJitLink", "nvidia-nvjitlink", pattern=_COMPILER_VERSION),
    Component("NVRTC", "nvrtc", "nvidia-cuda-nvrtc", pattern=_COMPILER_VERSION),
    Component("CUPTI", "cupti", "nvidia-cuda-cupti"),
    Component("cuFile", "cufile", "nvidia-cufile", prefix="cuFile"),
]


def component_of_file(name: str) -> Component | None:
    return next((each for each in COMPONENTS if each.is_file(name)), None)


def component_of_symbol(symbol: str) -> Component | None:
    by_prefix = {each.prefix or each.stem: each for each in COMPONENTS}
    return by_prefix.get(max(filter(symbol.lstrip("_").startswith, by_prefix), key=len, default=""))


def parse_version(text: str) -> Version:
    """The numbers that `text` starts with."""
    match = re.match(r"[0-9]{1,9}(\.[0-9]{1,9})*", text)
    return tuple(map(int, match[0].split("."))) if match else ()


def format_version(version: Version) -> str:
    return ".".join(map(str, version))


def is_older(one: Version, other: Version) -> bool:
    """Compares only the parts that both have: a file's 13.1.1 is not older than wheel 13.1.1.3."""
    return one[: len(other)] < other[: len(one)]


def version_in_contents(component: Component, library: Library) -> Version:
    with suppress(UnreadableLibrary):
        if component.pattern and (match := re.search(component.pattern, library.rodata())):
            return parse_version(match[1].decode())
        if component.function:
            return _version_in_code(component, library)
    return ()


def version_in_name(library: Library) -> Version:
    """As in libcublas.so.12.4.5.8, to which a system's libcublas.so.12 is a link."""
    return parse_version(os.path.realpath(library.path).rpartition(".so.")[2])


def cuda_major_of(component: Component, library: Library) -> int | None:
    """The major version of CUDA that the file was built for, if the file states it."""
    if component is NCCL:
        with suppress(UnreadableLibrary):
            match = re.search(rb"NCCL version [0-9.]+\+cuda([0-9]{1,3})", library.rodata())
            return int(match[1]) if match else None
    if component.stem in ("cudart", "cublas", "cublasLt", "nvJitLink", "nvrtc", "cupti"):
        return next(iter(parse_version(library.soname.rpartition(".so.")[2])), None)
    return None


def _version_in_code(component: Component, library: Library) -> Version:
    """Finds the one constant in the version function that has the soname's major version."""
    suffix, unit = library.soname.rpartition(".so.")[2], component.major_unit
    code = library.definition(component.function)
    backend = library.path.parent / f"lib{component.backend}.so.{suffix}"
    if component.backend and backend.exists():
        code = Library(backend).definition(component.function)
    versions = {
        (number // unit, number % unit // 100, number % 100)
        for number in (int.from_bytes(found, "little") for found in _MOV.findall(code))
        if number >= 100 and (number // unit,) == parse_version(suffix)[:1]
    }
    return versions.pop() if len(versions) == 1 and library.machine == "EM_X86_64" else ()
