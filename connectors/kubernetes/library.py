"""The parts of kubernetes-asyncio that Fallow uses: credentials and connections.

Its packages import a class for every kind and API of Kubernetes, which takes 37 MB in each process that
talks to the API server. Fallow reads plain JSON, so it loads those packages without running their `__init__`.
"""

import sys
from importlib.util import find_spec, module_from_spec

for _name in "kubernetes_asyncio", "kubernetes_asyncio.client", "kubernetes_asyncio.client.models":
    if _name not in sys.modules and (_spec := find_spec(_name)):
        sys.modules[_name] = module_from_spec(_spec)

from kubernetes_asyncio.client.api_client import ApiClient  # noqa: E402
from kubernetes_asyncio.client.configuration import Configuration  # noqa: E402

# Its config package takes these two from there.
vars(sys.modules["kubernetes_asyncio.client"]).update(ApiClient=ApiClient, Configuration=Configuration)

from kubernetes_asyncio import config  # noqa: E402

__all__ = ["ApiClient", "Configuration", "config"]
