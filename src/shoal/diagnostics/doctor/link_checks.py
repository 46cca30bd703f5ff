"""Checks that the dynamic loader could load torch, and the extensions that are built on it."""

import os
import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from shoal._utils.formatting import describe_names
from shoal.diagnostics.doctor import components, fixes
from shoal.diagnostics.doctor.components import CUDNN, NVSHMEM, Version, format_version
from shoal.diagnostics.doctor.elf import Library, UnreadableLibrary
from shoal.diagnostics.doctor.installation import Dependency, Installation
from shoal.diagnostics.doctor.loader import LinkError, SharedObject
from shoal.diagnostics.doctor.report import Finding, fault, warning
from shoal.diagnostics.doctor.wheels import Wheel

_TORCH_SYMBOL = re.compile(r"_Z[A-Z]*(3c10|2at|5torch|4c10d)|aoti_torch_")
# NVSHMEM's device library is linked statically into each user, with its version in this variable.
_NVSHMEM_DEVICE_VERSION = "_ZL27nvshmemi_device_lib_version"
# The layout of its queue pairs changed here: https://github.com/deepseek-ai/DeepEP/pull/696
_NVSHMEM_NEW_LAYOUT = (3, 5, 19)


def check_import(torch: Installation) -> Iterator[Finding]:
    for error in torch.loader.preload_errors:
        message = f"{error.name} is to be preloaded, but {(*error.details, 'is not there')[0]}."
        yield warning("preload", message, fixes.remove_from(torch, "LD_PRELOAD", Path(error.name)))
    first: dict[object, Finding] = {}  # One finding per cause.
    for error in torch.link_errors:
        if error.kind == "symbols":
            for finding in _explain_symbols(torch, error):
                first.setdefault(finding.fix, finding)
        else:
            first.setdefault((error.kind, error.path or error.name), _explain_file(torch, error))
    yield from first.values()


def check_cudnn_parts(torch: Installation) -> Iterator[Finding]:
    """cuDNN loads its sub-libraries at first use, and may then get those of another copy."""
    if not (cudnn := torch.dependencies.get(CUDNN)) or not (main := cudnn.loaded):
        return
    major = main.library.soname.rpartition(".")[2]
    for path in sorted(main.path.parent.glob(f"libcudnn_*.so.{major}")):
        part = torch.loader.find(path.name, main)
        if isinstance(part, LinkError) and part.kind == "unreadable":
            yield _explain_file(torch, part)
        elif isinstance(part, SharedObject) and not part.path.samefile(path):
            message = f"{main.path} would load {part.path}, of another cuDNN, by {part.via}."
            fix = fixes.for_library(torch, main.path.name, part.path, part.via)
            yield warning("mixed-cudnn", message, fix)
            return


def check_extensions(torch: Installation) -> Iterator[Finding]:
    """Checks torch's own libraries, and those of other wheels that link to torch or NVSHMEM."""
    first: dict[tuple[Wheel, str], Finding] = {}  # One finding per wheel and code.
    for path, (entry, *_) in torch.wheels.entries.items():
        if entry.wheel.name.startswith("nvidia-"):
            continue
        with suppress(UnreadableLibrary):
            library = Library(path)
            findings = [*_check_nvshmem(torch, entry.wheel, library)]
            if entry.wheel.name != "torch" and not torch.link_errors:
                findings += _check_extension(torch, entry.wheel, library)
            for finding in findings:
                first.setdefault((entry.wheel, finding.code), finding)
    yield from first.values()


def describe_loaded(torch: Installation, dependency: Dependency) -> str:
    assert dependency.loaded
    cuda = components.cuda_major_of(dependency.component, dependency.loaded.library)
    build = f" for CUDA {cuda}" if cuda and cuda != torch.cuda_major else ""
    name = f"{dependency.component.name} {format_version(dependency.version)}".strip()
    return f"{dependency.loaded.path} ({name}{build}, found by {dependency.loaded.via})"


def _explain_file(torch: Installation, error: LinkError) -> Finding:
    assert error.requester
    fix = fixes.for_library(torch, error.name, error.path, error.via)
    requester, is_path = error.requester.path.name, "/" in error.name
    file = os.path.normpath(error.path or "") + ("" if is_path else f" (found by {error.via})")
    if error.kind == "unreadable":
        return fault("unreadable-library", f"{file} {error.details[0]}.", fix)
    if error.kind == "version":
        message = f"{requester} needs {error.details[0]}, and {file} is too old to have it."
        return fault("missing-symbol", message, fix)
    message = f"{requester} needs {error.name}, which the loader would not find."
    if is_path:
        message = f"There is no {error.name}: this torch is incomplete, or for another Python."
    return fault("missing-library", message, fix)


def _explain_symbols(torch: Installation, error: LinkError) -> Iterator[Finding]:
    assert error.requester
    by_component = defaultdict(list)
    for symbol in error.details:
        by_component[components.component_of_symbol(symbol)].append(symbol)
    for component, symbols in by_component.items():
        dependency = torch.dependencies.get(component) if component else None
        message = f"{error.requester.path.name} needs {describe_names(symbols)}, which"
        if dependency and (cause := dependency.loaded):
            message += f" {describe_loaded(torch, dependency)} lacks."
        else:
            overrides = [each for each in error.requester.scope() if each.via.startswith("LD_")]
            cause = overrides[0] if overrides else error.requester
            message += " none of its libraries has."
            message += f" {cause.path} comes from {cause.via}." if overrides else ""
        name = cause.library.soname or cause.path.name
        fix = fixes.for_library(torch, name, cause.path, cause.via)
        yield fault("missing-symbol", message, fix)


def _check_extension(torch: Installation, wheel: Wheel, library: Library) -> Iterator[Finding]:
    if not any(name.startswith(("libtorch", "libc10")) for name in library.needed):
        return
    what, fix = f"{library.path.name}, of {wheel},", fixes.rebuild(torch, wheel)
    runtime = next(filter(components.RUNTIME.is_file, library.needed), None)
    if runtime and not runtime.partition(".so.")[2].startswith(str(torch.cuda_major)):
        build = f"for CUDA {torch.cuda}" if torch.cuda else "without CUDA"
        yield warning("mixed-cuda", f"{what} needs {runtime}, and torch was built {build}.", fix)
    before = len(torch.loader.loaded)
    errors = torch.loader.dlopen(library.path, wheel.name)
    torch.loader.unload_from(before)
    # Only torch's symbols count. The extension's package may load the others' libraries first.
    symbols = [name for error in errors if error.kind == "symbols" for name in error.details]
    if missing := list(filter(_TORCH_SYMBOL.match, symbols)):
        message = f"{what} was built for another torch than {torch.version}"
        yield fault("extension", f"{message}, which lacks {describe_names(missing, 1)}.", fix)


def _check_nvshmem(torch: Installation, wheel: Wheel, library: Library) -> Iterator[Finding]:
    if not (name := next(filter(NVSHMEM.is_file, library.needed), None)):
        return
    host = torch.loader.find(name, SharedObject(library, ""))
    variable = library.definition(_NVSHMEM_DEVICE_VERSION)
    if isinstance(host, LinkError) or len(variable) != 12:
        return
    built: Version = struct.unpack("<3i", variable)
    if not (found := components.version_in_contents(NVSHMEM, host.library)):
        return
    message = (
        f"{library.path.name}, of {wheel}, has the device code of NVSHMEM {format_version(built)}, "
        f"and the host library {host.path} is {format_version(found)}. "
    )
    if wheel.name == "torch":
        fix = fixes.for_library(torch, name, host.path, host.via)
    else:
        pin = f"{NVSHMEM.wheel}-cu{torch.cuda_major}=={format_version(built)}"
        fix = f"{fixes.rebuild(torch, wheel)}  # or pin {pin}"
    if built[0] != found[0] or built[:2] > found[:2]:
        message += "NVSHMEM does not start with an older host library, or another major version."
        yield fault("nvshmem", message, fix)
    elif built < _NVSHMEM_NEW_LAYOUT <= found:
        release = format_version(_NVSHMEM_NEW_LAYOUT)
        message += f"An internal layout changed in {release}, which breaks code that reads it."
        yield Finding("warning" if wheel.name == "torch" else "fault", "nvshmem", message, fix)
