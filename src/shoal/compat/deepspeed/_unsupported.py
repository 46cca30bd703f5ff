"""Errors for the DeepSpeed names and modules that Shoal does not provide."""

import sys
from functools import partial
from importlib.abc import MetaPathFinder
from typing import NoReturn

from shoal.compat.deepspeed.config.settings import SEE_DOCS

_PACKAGE = __name__.rpartition(".")[0]


def explain_missing_names() -> None:
    """Installs the errors in the package's public modules, once it has imported them all."""
    sys.meta_path.append(_Finder())
    for name, module in list(sys.modules.items()):
        if name.startswith(_PACKAGE) and "._" not in name and ".config" not in name:
            vars(module).setdefault("__getattr__", partial(_raise_missing, name))
            # `from module import name` drops that error's text, but a package asks the finder.
            vars(module).setdefault("__path__", [])


def _raise_missing(owner: str, name: str) -> NoReturn:
    raise AttributeError(unsupported_message(f"{owner}.{name}"))


def unsupported_message(name: str) -> str:
    return f"Shoal does not offer {name.replace(_PACKAGE, 'deepspeed')}. {SEE_DOCS}"


class _Finder(MetaPathFinder):
    """It is last in `sys.meta_path`, so it is asked only for modules that do not exist."""

    def find_spec(self, fullname: str, *_: object, **__: object) -> None:
        if fullname.startswith(f"{_PACKAGE}."):
            raise ImportError(unsupported_message(fullname), name=fullname)
