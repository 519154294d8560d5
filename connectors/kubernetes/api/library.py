"""Loads the part of kubernetes-asyncio that Fallow uses: its credentials and its connections.

Its packages would import a class for every kind and API, which is 900 modules and 37 MB. Here they are left
empty until somebody asks one for a name that it lacks.
"""

import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any

_ROOT = "kubernetes_asyncio"


def load_client() -> None:
    """After it, `kubernetes_asyncio.config` and the client's `ApiClient` and `Configuration` cost no more."""
    if _ROOT in sys.modules:
        return
    root, client, models = map(_empty_package, (_ROOT, f"{_ROOT}.client", f"{_ROOT}.client.models"))
    vars(root)["client"], vars(client)["models"] = client, models
    vars(client).update(
        ApiClient=import_module(f"{_ROOT}.client.api_client").ApiClient,
        Configuration=import_module(f"{_ROOT}.client.configuration").Configuration,
    )
    import_module(f"{_ROOT}.config")
    for package in root, client, models:
        vars(package)["__getattr__"] = partial(_fill, package)


def _empty_package(name: str) -> ModuleType:
    if not (spec := find_spec(name)):
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    return sys.modules.setdefault(name, module_from_spec(spec))


def _fill(package: ModuleType, name: str) -> Any:
    del package.__getattr__
    assert package.__spec__ and package.__spec__.loader
    package.__spec__.loader.exec_module(package)
    return getattr(package, name)
