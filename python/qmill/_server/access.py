"""Who may use the server."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from qmill._server.errors import ApiError

OPEN_PATHS = frozenset({"/", "/health", "/v1/health"})
"""These need no key."""

KEY_NUMBER = "qmill.key_number"
"""Where a request's ASGI scope has what `Access.check` returned."""

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::[0-9]+)?", re.ASCII)


@dataclass(frozen=True)
class Access:
    """With keys, a request needs one of them. Without, it must not come from a foreign web page.

    A page elsewhere gives itself away by `Origin`. If its owner has pointed its name at this
    machine (DNS rebinding), the two look alike, and then `Host` gives it away.
    """

    keys: Sequence[str] = field(default=(), repr=False)
    origins: Sequence[str] = ()
    """Those of other sites whose pages may call the server. `*` is any."""
    hosts: Sequence[str] = ()
    """Names that the server goes by, besides loopback's. `*` is any."""
    exposed: bool = False
    """It listens beyond loopback, so it also goes by any IP address, which nobody can rebind."""

    def check(self, path: str, headers: Headers) -> int:
        """Returns the number of the request's key, counted from 1, or 0 if it needs none."""
        if self.keys:
            number = self._key_number(headers)
            if path not in OPEN_PATHS and not number:
                raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
            return number
        host = headers.get("host", "localhost").lower()  # Only programs leave it out.
        if not self._goes_by(host):
            raise ApiError(403, f"the Host {host!r} is refused: allow it with --allowed-hosts")
        origin = headers.get("origin")
        allowed = {None, f"http://{host}", f"https://{host}", *self.origins}
        if origin not in allowed and "*" not in allowed:
            raise ApiError(403, f"the Origin {origin!r} is refused: allow it with --cors-origins")
        return 0

    def _key_number(self, headers: Headers) -> int:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offers = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        # Digests are of one length, so the time does not tell a key's length either.
        offered = [hashlib.sha256(offer.encode("latin-1")).digest() for offer in offers if offer]
        wanted = [hashlib.sha256(key.encode()).digest() for key in self.keys]
        matches = (n * hmac.compare_digest(a, b) for a in offered for n, b in enumerate(wanted, 1))
        return max(matches, default=0)

    def _goes_by(self, authority: str) -> bool:
        if not (match := _AUTHORITY.fullmatch(authority)):
            return False
        name = match[1] or match[2]
        if not {"*", name, authority}.isdisjoint(self.hosts):
            return True
        try:
            return ipaddress.ip_address(name).is_loopback or self.exposed
        except ValueError:
            return name == "localhost"


@dataclass(frozen=True)
class Guard:
    """The middleware that applies `Access` before anything reads a body."""

    app: ASGIApp
    access: Access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        try:
            scope[KEY_NUMBER] = self.access.check(scope["path"], Headers(scope=scope))
        except ApiError as error:
            app = error.response(scope["path"])
        await app(scope, receive, send)
