"""The routes."""

import base64
import hashlib
import importlib.resources
import re
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from datetime import datetime, timezone

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from qmill._server.access import Access, Guard
from qmill._server.apis.base import Generation, Inquiry
from qmill._server.apis.chat import ChatBody
from qmill._server.apis.completions import CompletionBody
from qmill._server.apis.messages import CountTokensBody, MessagesBody
from qmill._server.apis.responses import ResponsesBody
from qmill._server.apis.vocabulary import DetokenizeBody, TokenizeBody
from qmill._server.dispatcher import Dispatcher
from qmill._server.errors import ApiError, Json, json_response
from qmill._server.exchange import Endpoint
from qmill._server.metrics import Metrics
from qmill._server.openapi import openapi
from qmill._server.served import Served

BODIES: dict[str, type[Inquiry] | type[Generation]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
    "/v1/messages/count_tokens": CountTokensBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
}
_ALIASES = {
    # llama-server has these too.
    "/chat/completions": "/v1/chat/completions",
    "/responses": "/v1/responses",
    "/models": "/v1/models",
    "/v1/health": "/health",
}

Handler = Callable[[Request], Awaitable[Response]]


def create_app(
    served: Served, access: Access, dispatcher: Dispatcher, metrics: Metrics, workers: Executor
) -> Starlette:
    card = _model_card(served)
    listing = {"object": "list", "data": [card], "has_more": False}
    listing |= {"first_id": served.name, "last_id": served.name}

    async def health(request: Request) -> Response:
        if dispatcher.refusal:
            return dispatcher.refusal.response(request.url.path)
        return json_response({"status": "ok"})

    pages: dict[str, Handler] = {
        "/": _handler(_chat_page),
        "/health": health,
        "/v1/models": _handler(lambda: json_response(listing)),
        "/v1/models/{name:path}": _handler(lambda: json_response(card)),
        "/metrics": _handler(
            lambda: Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)
        ),
        "/openapi.json": _handler(lambda: json_response(openapi(BODIES))),
    }
    routes = {path: Route(path, handler) for path, handler in pages.items()}
    for path, body in BODIES.items():
        endpoint = Endpoint(body, served, dispatcher, metrics, workers)
        routes[path] = Route(path, endpoint, methods=["POST"])
    for alias, path in _ALIASES.items():
        routes[alias] = Route(alias, routes[path].endpoint, methods=routes[path].methods)

    middleware = [Middleware(Guard, access)]
    if access.origins:  # It comes first, since a browser sends no key with a preflight request.
        cors = Middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
        )
        middleware.insert(0, cors)
    return Starlette(
        routes=list(routes.values()),
        middleware=middleware,
        exception_handlers={HTTPException: _no_route},
    )


def _handler(make: Callable[[], Response]) -> Handler:
    async def handle(request: Request) -> Response:
        return make()

    return handle


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"]
    response = ApiError(error.status_code, f"{request.method} {path}: {error.detail}").response(
        path
    )
    response.headers.update(error.headers or {})
    return response


def _model_card(served: Served) -> Json:
    """It has the fields of OpenAI, of vLLM and of Anthropic."""
    now, context = int(time.time()), served.engine.context
    return {
        "id": served.name,
        "object": "model",
        "created": now,
        "owned_by": "qmill",
        "max_model_len": context,
        "type": "model",
        "display_name": served.name,
        "created_at": datetime.fromtimestamp(now, timezone.utc),
        "lifecycle": "active",
        "max_input_tokens": context,
    }


def _chat_page() -> Response:
    """The browser may run the page's own script and style, and reach this server alone."""
    page = importlib.resources.files("qmill._server").joinpath("page.html").read_text("utf-8")
    policy = "default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'"
    for tag, text in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        policy += f"; {tag}-src 'sha256-{digest}'"
    return HTMLResponse(page, headers={"Content-Security-Policy": policy})
