"""One POST, from its body to the last byte of its answer."""

import asyncio
import functools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import TypeVar

from pydantic_core import to_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from qmill._chat import BusyError, Event, Reply
from qmill._server import limits
from qmill._server.access import KEY_NUMBER
from qmill._server.apis.base import Frame, Generation, Inquiry, Writer
from qmill._server.dispatcher import Dispatcher, Job
from qmill._server.errors import ApiError, json_response
from qmill._server.log import log, log_bug
from qmill._server.metrics import Metrics
from qmill._server.served import Served

Result = TypeVar("Result")

_CLIENT_LEFT = 499  # As nginx logs it.
_TOKENS_ON_THE_LOOP = 256
"""A worker writes a stream's larger backlog, and its echo."""
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would hold the events back.
]


@dataclass(frozen=True)
class Endpoint:
    """The ASGI application for one kind of body."""

    body: type[Inquiry] | type[Generation]
    served: Served
    dispatcher: Dispatcher
    metrics: Metrics
    workers: Executor

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _Exchange(self, Request(scope, receive), send).run()


class _Exchange:
    def __init__(self, endpoint: Endpoint, request: Request, send: Send) -> None:
        self._endpoint = endpoint
        self._request = request
        self._send = send
        self._arrived = time.monotonic()
        self._replies: Sequence[Reply] = ()
        self._streaming: Writer | None = None

    async def run(self) -> None:
        status = 200
        try:
            with self._endpoint.dispatcher.admission():
                await self._answer()
        except ApiError as error:
            status = await self._fail(error)
        except Exception as error:
            log_bug(error)
            status = await self._fail(ApiError(500, "the server failed: see its log"))
        self._record(status)

    async def _answer(self) -> None:
        try:
            data = await asyncio.wait_for(self._read_body(), limits.BODY_SECONDS)
        except asyncio.TimeoutError:
            raise ApiError(408, f"the body took over {limits.BODY_SECONDS} s to arrive") from None
        except ClientDisconnect:
            raise ApiError(_CLIENT_LEFT, "the client has left") from None
        prepared = await self._in_worker(lambda: self._prepare(data))
        if isinstance(prepared, Response):
            await self._respond(prepared)
        else:
            await self._generate(*prepared)

    async def _read_body(self) -> bytes:
        too_large = f"the body has over {limits.BODY_BYTES} bytes"
        if int(self._request.headers.get("content-length", 0)) > limits.BODY_BYTES:
            raise ApiError(413, too_large)
        if (encoding := self._request.headers.get("content-encoding", "identity")) != "identity":
            raise ApiError(415, f"the Content-Encoding {encoding!r} is not supported")
        data = bytearray()
        async for chunk in self._request.stream():
            data += chunk
            if len(data) > limits.BODY_BYTES:
                raise ApiError(413, too_large)
        return bytes(data)

    def _prepare(self, data: bytes) -> Response | tuple[Job, Writer]:
        """All that takes time in proportion to the prompt."""
        served = self._endpoint.served
        try:
            body = self._endpoint.body.parse(data)
            if isinstance(body, Inquiry):
                return json_response(body.answer(served))
            replies = [reply for query in body.queries(served) for reply in served.prepare(query)]
        except ValueError as error:
            raise ApiError(400, str(error)) from None
        except RecursionError:
            raise ApiError(400, "a value in the request is nested too deeply") from None
        except BusyError as error:
            raise ApiError(503, str(error)) from None
        if (tokens := sum(reply.prompt_tokens for reply in replies)) > limits.CHOICE_TOKENS:
            product = "the prompts' tokens times n"
            raise ApiError(400, f"{product} are {tokens}, and at most {limits.CHOICE_TOKENS}")
        job = Job(replies, self._arrived, body.stream, self._request.scope[KEY_NUMBER])
        return job, body.writer(served, replies)

    async def _generate(self, job: Job, writer: Writer) -> None:
        dispatcher = self._endpoint.dispatcher

        async def watch() -> None:
            while (await self._request.receive())["type"] != "http.disconnect":
                pass
            dispatcher.abort(job, ApiError(_CLIENT_LEFT, "the client has left"))

        await dispatcher.start(job, self._endpoint.workers)
        self._replies = job.replies
        watcher = asyncio.create_task(watch())
        try:
            if job.streamed:
                await self._stream(job, writer)
            else:
                events = await job.next_changes()
                await self._respond(
                    await self._in_worker(lambda: json_response(writer.whole(events)))
                )
        finally:
            watcher.cancel()
            dispatcher.abort(job, ApiError(500, "the request has failed"))

    async def _stream(self, job: Job, writer: Writer) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._streaming = writer
        await self._write(_encoded(writer.begin()))
        last = False
        while not last:
            changes = await job.next_changes()
            # A reply moves on at any `await`, unless its job is paused.
            backlog, job.backlog, last = job.backlog, 0, not job.unfinished
            news = functools.partial(_news, writer, changes, last)
            if backlog > _TOKENS_ON_THE_LOOP or any(map(writer.owes_echo, changes)):
                with self._endpoint.dispatcher.paused(job):
                    data = await self._in_worker(news)
            else:
                data = news()
            await self._write(data, last)

    async def _fail(self, error: ApiError) -> int:
        if self._streaming:
            await self._write(_encoded(self._streaming.fail(error)), last=True)
        else:
            await self._respond(error.response(self._request.scope["path"]))
        return error.status

    async def _in_worker(self, work: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._endpoint.workers, work)

    async def _respond(self, response: Response) -> None:
        await response(self._request.scope, self._request.receive, self._send)

    async def _write(self, data: bytes, last: bool = False) -> None:
        if data or last:
            await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    def _record(self, status: int) -> None:
        path, seconds = self._request.scope["path"], time.monotonic() - self._arrived
        metrics, line = self._endpoint.metrics, f"{path} {status} in {seconds:.3f} s"
        metrics.requests.labels(path, status).inc()
        if replies := self._replies:
            metrics.duration.observe(seconds)
            line += (
                f": {sum(reply.prompt_tokens for reply in replies)} prompt tokens,"
                f" {sum(reply.cached_tokens for reply in replies)} cached,"
                f" {sum(len(reply.token_ids) for reply in replies)} generated"
            )
            if drafted := sum(reply.drafted_tokens for reply in replies):
                accepted = sum(reply.accepted_tokens for reply in replies)
                line += f", {accepted} of {drafted} drafts accepted"
        log.info("%s", line)


def _news(writer: Writer, changes: Mapping[int, Sequence[Event]], last: bool) -> bytes:
    data = b"".join([_encoded(writer.add(*change)) for change in changes.items()])
    if last:
        return data + _encoded(writer.end())
    return data if changes else b": ping\n\n"


def _encoded(frames: Iterable[Frame]) -> bytes:
    return b"".join([_event(frame) for frame in frames])


def _event(frame: Frame) -> bytes:
    if isinstance(frame, str):
        return b"data: %b\n\n" % frame.encode()
    name = b"event: %b\n" % frame["type"].encode() if "type" in frame else b""
    # Some clients split lines at U+2028 and U+0085 too, so those must be escaped.
    return b"%bdata: %b\n\n" % (name, to_json(frame, ensure_ascii=True))
