"""The HTTP server. Each API in `apis` translates to `Query`, and from the events of `Reply`."""

from qmill._server.access import Access
from qmill._server.served import Served
from qmill._server.server import Server, bind, resolve

__all__ = ["Access", "Served", "Server", "bind", "resolve"]
