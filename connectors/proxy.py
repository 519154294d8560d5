"""Which proxy the environment names for a URL, by the rules of Kubernetes' own tools."""

from ipaddress import ip_address, ip_network
from urllib.request import getproxies_environment

from yarl import URL

from common.errors import FallowError

_NEVER_PROXIED = ("localhost", "127.0.0.0/8", "::1")  # as a port-forward is


def proxy_for(url: URL) -> URL | None:
    """aiohttp's own look-up knows no address ranges, which fill a cluster's NO_PROXY, and reads .netrc."""
    proxies = getproxies_environment()
    exempt = [*_NEVER_PROXIED, *proxies.get("no", "").lower().replace(",", " ").split()]
    if not (text := proxies.get(url.scheme)) or any(_covers(entry, url) for entry in exempt):
        return None
    try:
        proxy = URL(text if "://" in text else f"http://{text}")
    except ValueError:
        proxy = URL()
    if not proxy.host or proxy.scheme not in ("http", "https"):
        # It may hold a password, so it is not quoted.
        raise FallowError(f"{url.scheme.upper()}_PROXY must be a URL such as http://HOST:PORT")
    return proxy


def _covers(entry: str, url: URL) -> bool:
    host = url.host or ""
    if entry.count(":") == 1 or "]" in entry:  # else a colon is part of an address
        entry = entry.removesuffix(f":{url.port}")
    try:
        return ip_address(host) in ip_network(entry.strip("[]"), strict=False)
    except ValueError:
        return entry == "*" or f".{host}".endswith(f".{entry.lstrip('*.')}")
