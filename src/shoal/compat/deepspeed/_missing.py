"""The errors for those of DeepSpeed's names that are not offered."""

import sys
from importlib.abc import MetaPathFinder
from typing import Any, NoReturn

from shoal.compat.deepspeed.config.settings import GUIDE

_PACKAGE = __name__.rpartition(".")[0]


def explain_others(namespace: dict[str, Any]) -> None:
    """For a module, given its globals."""

    def find(name: str) -> NoReturn:
        raise AttributeError(not_offered(f"{namespace['__name__']}.{name}"))

    namespace["__getattr__"] = find
    # `from module import name` drops that error's text, but in a package it asks the finder.
    namespace.setdefault("__path__", [])


def not_offered(name: str) -> str:
    return f"Shoal does not offer {name.replace(_PACKAGE, 'deepspeed')}. {GUIDE}"


class _Finder(MetaPathFinder):
    """It comes last, so it hears only of modules that do not exist."""

    def find_spec(self, fullname: str, *_: object, **__: object) -> None:
        if fullname.startswith(f"{_PACKAGE}."):
            raise ImportError(not_offered(fullname), name=fullname)


sys.meta_path.append(_Finder())
