"""One name for an instance, from its Node's provider ID or from its resource ID on a bill.

Names are in lower case. Azure ignores case and writes one ID in several ways; AWS and Google use no capitals.
"""

import re
from functools import lru_cache

_AWS_RESOURCE = re.compile(r"(?:arn:[^/]+:instance/)?(i-[0-9a-z]+)")
_AWS_NODE = re.compile(r"aws:/+(?:[^/]+/)*(i-[0-9a-z]+)")
# A bill gives the project's number and a Node gives its ID, so the project is no part of the name.
_GOOGLE_RESOURCE = re.compile(r"(?:.*/)?projects/([^/]+)/(?:zones|locations)/([^/]+)/instances/([^/]+)")
_GOOGLE_NODE = re.compile(r"gce://[^/]+/([^/]+/[^/]+)")
_AZURE_SCALE_SET = re.compile(r"/subscriptions/.+/microsoft\.compute/virtualmachinescalesets/[^/]+")
_AZURE_MACHINE = re.compile(r"/subscriptions/.+/microsoft\.compute/(?:.+/)?virtualmachines/[^/]+")
_AZURE_VM_NUMBER = re.compile(r'"vmname"\s*:\s*"[^"]*_(\d+)"', re.IGNORECASE)

_GPU_TYPE = re.compile(
    r"\b(?:p|g|gr)\d[a-z0-9-]*\.(?:\d*x?large|metal)\b"  # AWS
    r"|\bStandard_N[CDGV]\d\w*|\bN[CDGV]\w*(?: \w+){0,3} Series\b"  # Azure
    r"|\b(?i:nvidia(?: \w+){1,3} \(?(?:1 )?gpu)\b|\b[AG]\d\w*(?= Instance (?:Core|Ram)\b)"  # Google
)
_ANY_TYPE = re.compile(
    r"\b[a-z]+\d[a-z0-9-]*\.(?:\d*x?large|metal|medium|small|micro|nano)\b|\bStandard_[A-Z]"
)
_OTHER_USE = re.compile(r"EC2SP:(?!(?:p|g|gr)\d)|\bEBS:|-Bytes\b")
_COMPUTE = re.compile(r"^$|ec2|compute|virtual machine|savings ?plan|invoice", re.IGNORECASE)

AWS, AZURE, GOOGLE = "AWS", "Azure", "Google Cloud"
_NODE_SCHEMES = {"aws": AWS, "azure": AZURE, "gce": GOOGLE}
_CLOUDS = {
    AWS: re.compile(r"arn:aws|(i|cr)-[0-9a-z]+$|aws\b|amazon"),
    AZURE: re.compile(r"/subscriptions/|/providers/microsoft|microsoft|azure"),
    GOOGLE: re.compile(r"//[^/]+\.googleapis\.com/|projects/|google|gcp"),
}


def cloud_of_node(provider_id: str) -> str:
    return _NODE_SCHEMES.get(provider_id.strip().lower().partition(":")[0], "")


@lru_cache(4096)
def cloud_of_line(resource_id: str, provider: str) -> str:
    texts = resource_id.lower(), provider.lower()
    return next((cloud for text in texts for cloud, start in _CLOUDS.items() if start.match(text)), provider)


def instance_of_node(provider_id: str) -> str:
    """Another cloud's provider ID stands for itself, and matches no line."""
    text = provider_id.strip().lower()
    if found := _AWS_NODE.fullmatch(text) or _GOOGLE_NODE.fullmatch(text):
        return found[1]
    return "/" + text.removeprefix("azure:").lstrip("/") if text.startswith("azure:") else text


def aws_instance(resource_id: str) -> str:
    found = _AWS_RESOURCE.fullmatch(resource_id.lower())
    return found[1] if found else ""


def google_instance(resource_id: str, resource_name: str) -> tuple[str, str] | None:
    """The instance and its project. The ID ends in a number that no Node knows, so the name is needed."""
    text = resource_id.lower()
    found = _GOOGLE_RESOURCE.fullmatch(text)
    if not found or (text.startswith("//") and not text.startswith("//compute.")):
        return None
    name = resource_name.lower().rpartition("/")[2] or found[3]
    return "" if name.isdigit() else f"{found[2]}/{name}", found[1]


def azure_instance(resource_id: str, sku_details: str) -> str | None:
    """A scale set's lines have the set's ID, and their machine in the details. Empty if they do not."""
    text = resource_id.lower()
    if _AZURE_MACHINE.fullmatch(text):
        return text
    if not _AZURE_SCALE_SET.fullmatch(text):
        return None
    number = _AZURE_VM_NUMBER.search(sku_details)
    return f"{text}/virtualmachines/{number[1]}" if number else ""


@lru_cache(4096)
def gpu_type(*descriptions: str) -> str:
    found = _GPU_TYPE.search("\n".join(descriptions))
    return found[0] if found else ""


def may_be_of_gpus(service: str, *descriptions: str) -> bool:
    """For a credit or an unused commitment: whether nothing shows that it is of something else."""
    text = "\n".join(descriptions)
    is_other = _OTHER_USE.search(text) or (_ANY_TYPE.search(text) and not gpu_type(text))
    return bool(_COMPUTE.search(service)) and not is_other
