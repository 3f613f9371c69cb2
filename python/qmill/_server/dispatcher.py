"""Carries requests from the event loop to the engine, and their updates back."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor

import numpy as np

from qmill._chat import Event, Reply
from qmill._engine import Engine, Request, Update
from qmill._server.errors import ApiError
from qmill._server.log import log_bug
from qmill._server.metrics import Metrics

PING_SECONDS = 15.0
_RECEIVE_SECONDS = 0.1


class Job:
    """The replies to one HTTP request, and the events that its client has yet to be sent.

    Events collect here whether or not the client reads, so a slow one never holds up the engine.
    """

    def __init__(
        self, replies: Sequence[Reply], arrived: float, streamed: bool, key_number: int
    ) -> None:
        self.replies = replies
        self.arrived = arrived
        self.streamed = streamed
        self.requests = _for_the_engine([reply.request for reply in replies], key_number)
        self.ids: list[int] = []
        self.unfinished = len(replies)
        self.error: ApiError | None = None
        self.changes: dict[int, list[Event]] = {}
        """By choice. A choice with no events has moved on all the same, or has finished."""
        self.backlog = 0
        """The tokens that `changes` stand for."""
        self.held: list[Update] | None = None
        """While the job is paused, the updates that its replies have yet to get."""
        self.wake = asyncio.Event()

    async def next_changes(self) -> dict[int, list[Event]]:
        """Waits for news, or for the end unless `streamed`. Empty when it is time for a ping."""
        await self.wake.wait()
        self.wake.clear()
        if self.error:
            raise self.error
        changes, self.changes = self.changes, {}
        return changes


def _for_the_engine(requests: Sequence[Request], key_number: int) -> list[Request]:
    """Converts each prompt once, where `submit` would do it for each choice.

    Each API key has its own partition of the cache, so no client learns what another has sent.
    """
    prompts = {id(request.prompt): request.prompt for request in requests}
    arrays = {key: np.array(prompt, np.int32) for key, prompt in prompts.items()}
    return [
        dataclasses.replace(request, prompt=arrays[id(request.prompt)], cache_partition=key_number)
        for request in requests
    ]


class Dispatcher:
    """One client of the engine serves all jobs, so a step costs one wake-up of the event loop."""

    def __init__(self, engine: Engine, metrics: Metrics, max_queue: int) -> None:
        self.refusal: ApiError | None = None
        """Why no more requests can run."""
        self._engine = engine
        self._client = engine.client()
        self._metrics = metrics
        self._capacity = engine.sequences + max_queue
        self._admitted = 0
        self._choices: dict[int, tuple[Job, int]] = {}
        self._submitting = 0
        self._early: list[Update] = []  # They may have overtaken the ids that `submit` returns.

    @contextlib.contextmanager
    def admission(self) -> Iterator[None]:
        """A place for one HTTP request, from before its body is read until its answer is sent."""
        self._check_room(self._admitted)
        self._admitted += 1
        try:
            yield
        finally:
            self._admitted -= 1

    async def start(self, job: Job, workers: Executor) -> None:
        """A worker submits the job, since that copies each choice's prompt and biases."""
        self._check_room(len(self._choices) + self._submitting)
        loop = asyncio.get_running_loop()
        self._submitting += len(job.requests)
        try:
            job.ids = await loop.run_in_executor(workers, self._client.submit, job.requests)
        except ValueError as error:
            raise ApiError(400, str(error)) from None
        finally:
            self._submitting -= len(job.requests)
        self._choices |= {request: (job, choice) for choice, request in enumerate(job.ids)}
        early, self._early = self._early, []
        for update in early:
            self._deliver(update)
        if self.refusal:
            self.abort(job, self.refusal)

    @contextlib.contextmanager
    def paused(self, job: Job) -> Iterator[None]:
        """Keeps the job's replies as they are, so that another thread may read them."""
        job.held = []
        try:
            yield
        finally:
            held, job.held = job.held, None
            for update in held:
                self._deliver(update)

    def abort(self, job: Job, error: ApiError) -> None:
        """Frees what the job holds in the engine. One that has finished is left as it is."""
        for request in job.ids:
            if self._choices.pop(request, None):
                self._client.cancel(request)
                job.error = error
                job.wake.set()

    def close(self, error: ApiError) -> None:
        """Fails every job, and refuses those to come."""
        self.refusal = self.refusal or error
        for job in self._jobs():
            self.abort(job, error)

    async def run(self) -> None:
        """Delivers updates until it is closed. Raises `RuntimeError` if the device is lost."""
        loop = asyncio.get_running_loop()
        next_ping = loop.time() + PING_SECONDS
        with self._client as client, ThreadPoolExecutor(1, "qmill-updates") as thread:
            try:
                while not self.refusal:
                    updates = await loop.run_in_executor(thread, client.receive, _RECEIVE_SECONDS)
                    for update in updates:
                        self._deliver(update)
                    if self._engine.stats().failed:
                        raise RuntimeError(f"the device {self._engine.device} is lost")
                    if loop.time() >= next_ping:
                        next_ping = loop.time() + PING_SECONDS
                        self._ping()
            finally:
                self.close(ApiError(503, "the engine has stopped"))

    def _check_room(self, taken: int) -> None:
        if self.refusal:
            raise ApiError(self.refusal.status, self.refusal.message)
        if taken >= self._capacity:
            raise ApiError(503, f"the server is full, with {taken} requests: try again")

    def _jobs(self) -> set[Job]:
        return {job for job, _ in self._choices.values()}

    def _ping(self) -> None:
        for job in self._jobs():
            if job.streamed:
                job.wake.set()

    def _deliver(self, update: Update) -> None:
        if update.request not in self._choices:  # It was cancelled, or is being submitted.
            if self._submitting:
                self._early.append(update)
            return
        job, choice = self._choices[update.request]
        if job.held is not None:
            job.held.append(update)
            return
        reply = job.replies[choice]
        if update.finish == "error":
            self.abort(job, ApiError(400 if reply.is_refused else 500, update.error))
            return
        if update.tokens and not reply.token_ids:
            self._metrics.first_token.observe(time.monotonic() - job.arrived)
        try:
            job.changes.setdefault(choice, []).extend(reply.add(update))
        except Exception as error:  # It must not reach the other jobs.
            log_bug(error)
            self.abort(job, ApiError(500, "the server failed to read the model's answer"))
            return
        job.backlog += len(update.tokens)
        if reply.finish_reason:
            del self._choices[update.request]
            job.unfinished -= 1
            if not update.finish:
                self._client.cancel(update.request)
        if job.streamed or not job.unfinished:
            job.wake.set()
