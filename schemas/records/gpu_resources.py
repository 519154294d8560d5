"""The names of the resources that hold cards, or parts of them."""

import re

# The folds know a GPU by its resource's name alone. So one that only the config names gets this before it.
CONFIGURED_PREFIX = "gpu:"

AWS_VGPU = "k8s.amazonaws.com/vgpu"

_MODELS = (
    r"a(2|10|16|30|40|100|800|\d{4})|h(20|100|200|800)|b[123]00|g[bh]\d{2,3}"
    r"|l(2|4|20|40)|t4|v100|p(4|40|100)|k80|m60"
)
# NVIDIA's network operator uses the same domain, with names of the site's choice. So these are listed.
_NVIDIA = (
    r"[pv]?gpu([-_.](?!mem|core)[\w.-]+)?",
    r"mig-[\w.+-]+",
    rf"(nvidia[-_])?({_MODELS})[a-z]?([-_.][\w.-]+)?",
    r"[\w.-]*(tesla|geforce|rtx|gtx|quadro|titan|grid)[\w.-]*",
    r"(g[abhpv]|ad|tu)\d{3}[a-z]*_[\w.-]+",  # passed through to a virtual machine, and named after the chip
)
_RESOURCES = (
    rf"(dra\.)?nvidia\.com/(?i:{'|'.join(_NVIDIA)})",
    r"amd\.com/(gpu|[sdtqc]px_nps\d)",
    re.escape(AWS_VGPU),
    r"volcano\.sh/vgpu-number",
    rf"{CONFIGURED_PREFIX}.+",
)
GPU_RESOURCE = re.compile("|".join(_RESOURCES))


def is_shared_by_name(resource: str) -> bool:
    return resource.endswith(".shared") or resource == AWS_VGPU
