"""The upstream's URL, and the mapping of a client's request onto it."""

from dataclasses import dataclass
from ipaddress import ip_address

from yarl import URL

from explorer.errors import UserError

_VERSION_PREFIX = "/v1"


@dataclass(frozen=True)
class Upstream:
    url: URL

    @classmethod
    def from_text(cls, text: str) -> "Upstream":
        """Parse the value of --upstream. No error quotes it, since it may contain a key."""
        try:
            url = URL(text)
            is_valid = url.scheme in ("http", "https") and url.host and url.port and " " not in url.host
        except ValueError:
            is_valid = False
        if not is_valid:
            raise UserError("--upstream is not an http or https URL. Give one such as http://127.0.0.1:8000/v1.")
        if "@" in url.raw_authority or url.raw_query_string or url.raw_fragment:
            raise UserError(
                "--upstream must have no user name, password, query or fragment. "
                "Set those in the client: its headers and query are forwarded."
            )
        return cls(url)

    def build_url(self, target: URL) -> URL:
        """Return the URL for the request target `target`, whose scheme and host are ignored.

        `/v1` stands for the upstream's path. Other paths, such as `/health`, are siblings of `/v1`.
        """
        base, path = self.url.raw_path.rstrip("/"), target.raw_path
        if base and f"{path}/".startswith(f"{_VERSION_PREFIX}/"):
            path = base + path.removeprefix(_VERSION_PREFIX)
        else:
            path = base.removesuffix(_VERSION_PREFIX) + path
        return URL.build(
            scheme=self.url.scheme,
            authority=self.url.raw_authority,
            path=path,
            query_string=target.raw_query_string,
            encoded=True,
        )

    def is_loopback_port(self, port: int) -> bool:
        return self.url.port == port and self.url.host in ("127.0.0.1", "localhost", "0.0.0.0")


def is_local_host(authority: str) -> bool:
    """Return whether the Host header `authority` is an IP address or a name outside public DNS.

    A web page can resolve its own name to loopback (DNS rebinding). The proxy replaces the Host
    header, so the upstream could not refuse such a request.
    """
    try:
        host = URL(f"//{authority}").host or ""
        if "." in host and not host.endswith((".localhost", ".internal")):
            ip_address(host)
    except ValueError:
        return False
    return True
