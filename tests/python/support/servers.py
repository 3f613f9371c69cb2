"""Servers on loopback: in a thread around a scripted engine, or as the command itself."""

import contextlib
import http.client
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from types import SimpleNamespace

from prometheus_client.parser import text_string_to_metric_families

from qmill._engine import Logprobs, Update
from qmill._server import Access, Served, Server, bind, resolve

HI = [{"role": "user", "content": "Hi"}]
FAULT = object()
"""In a script, it fails the request."""


class ScriptedEngine:
    """Stands in for the engine and its one client. Each request gets the tokens of `say`."""

    device = "cpu"
    sequences = 4

    def __init__(self, model, context):
        self.model, self.context = model, context
        self.vocab_size, self.stop_ids = model.size, frozenset([model.eos])
        self.requests, self.cancelled = [], []
        self.running = {}
        self.failed = False
        self._ids = itertools.count()
        self._changed = threading.Condition()
        self.say("Yes")

    def say(self, *parts, step=1, ends=True, cached=0):
        """Unless it `ends`, a request then runs without a token until it is cancelled."""
        script = [[FAULT] if part is FAULT else self.model.tokens(part) for part in parts]
        self._script = [*itertools.chain(*script), *[self.model.eos] * ends]
        self._step, self._cached = step, cached

    def finish(self):
        with self._changed:
            for script in self.running.values():
                script.append(self.model.eos)
            self._changed.notify()

    @property
    def prompt(self):
        return self.model.tokenizer.decode(self.requests[-1].prompt, special=True)

    @property
    def messages(self):
        """Those of the last request, as its template got them."""
        turns = re.findall(r'(\{"(?:role|thinking)": .*?\})<\|im_end\|>', self.prompt)
        return [json.loads(turn) for turn in turns]

    @property
    def tools(self):
        listed = self.prompt.startswith("[")
        tools = json.JSONDecoder().raw_decode(self.prompt)[0] if listed else []
        return [tool["function"] for tool in tools]

    def stats(self):
        counts = ("waiting", "cache_use", "prompt_tokens", "cached_tokens", "generated_tokens")
        drafts = ("drafted_rows", "drafted_tokens", "accepted_tokens")
        zeros = dict.fromkeys((*counts, *drafts, "preemptions"), 0)
        return SimpleNamespace(running=len(self.running), failed=self.failed, **zeros)

    def client(self):
        return self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def submit(self, requests):
        ids = [next(self._ids) for _ in requests]
        with self._changed:
            self.requests += requests
            for id, request in zip(ids, requests, strict=True):
                script = self._script[: request.max_tokens]
                self.running[id] = deque([*script, *[None] * (script != self._script)])
            self._changed.notify()
        return ids

    def cancel(self, id):
        with self._changed:
            self.cancelled.append(id)
            self.running.pop(id, None)

    def receive(self, timeout):
        with self._changed:
            self._changed.wait_for(lambda: any(self.running.values()), timeout)
            return [self._advance(id) for id, script in list(self.running.items()) if script]

    def _advance(self, id):
        script = self.running[id]
        taken = [script.popleft() for _ in range(min(self._step, len(script)))]
        finish = {self.model.eos: "stop", None: "length", FAULT: "error"}.get(taken[-1])
        if finish:
            del self.running[id]
        tokens = [token for token in taken if isinstance(token, int)]
        scored = self.requests[id].logprobs is not None
        return Update(
            request=id,
            tokens=tokens,
            logprobs=[Logprobs(-0.5, [(t, -0.5), (0, -float("inf"))]) for t in tokens if scored],
            prompt_logprobs=[],
            cached_tokens=self._cached,
            finish=finish,
            error="the logits are not finite" if finish == "error" else "",
        )


class Remote:
    """A running server. The official clients check each answer against their types."""

    def __init__(self, port):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"

    def openai(self, key="none", strict=True):
        import openai

        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key,
            max_retries=0,
            _strict_response_validation=strict,
        )

    def anthropic(self, key="none"):
        import anthropic

        return anthropic.Anthropic(
            base_url=self.url, api_key=key, max_retries=0, _strict_response_validation=True
        )

    def send(self, path, body=None, headers=None, method=None):
        """Returns the connection, with the answer unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def fetch(self, *args, **options):
        with contextlib.closing(self.send(*args, **options)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
        is_json = response.headers["content-type"] == "application/json"
        response.json = json.loads(response.text) if is_json else None
        return response

    def metric(self, name):
        families = text_string_to_metric_families(self.fetch("/metrics").text)
        return sum(s.value for family in families for s in family.samples if s.name == name)


@contextlib.contextmanager
def scripted_server(model, access=None, context=4096, max_queue=64, grace=0, **settings):
    engine = ScriptedEngine(model, context)
    served = Served("mill", engine, model.tokenizer, **settings)
    server, ready = Server(served, access or Access(), max_queue, grace), threading.Event()
    with bind(resolve("127.0.0.1"), 0) as listener:
        remote = Remote(listener.getsockname()[1])
        remote.engine, remote.stop, remote.error = engine, server.stop, None

        def run():
            try:
                server.run_on(listener, ready.set)
            except RuntimeError as error:
                remote.error = error

        remote.thread = threading.Thread(target=run, daemon=True)
        remote.thread.start()
        assert ready.wait(60)
        try:
            yield remote
        finally:
            server.stop()
            remote.thread.join(60)
            assert not remote.thread.is_alive()


@contextlib.contextmanager
def serve_command(folder, model, *flags, env=None):
    """Runs `qmill serve`, with its log in `folder`."""
    command = [sys.executable, "-m", "qmill", "serve", model, "--port", "0", "-t", "1", *flags]
    inherited = {name: text for name, text in os.environ.items() if not name.endswith("_API_KEY")}
    log = folder / "server.log"
    with log.open("w") as stderr:
        process = subprocess.Popen(command, stderr=stderr, env=inherited | (env or {}))
    try:
        address = re.compile(r"at http://127\.0\.0\.1:([0-9]+)")
        wait_until(lambda: address.search(log.read_text()) or process.poll() is not None, 300)
        assert process.poll() is None, log.read_text()
        remote = Remote(int(address.search(log.read_text())[1]))
        remote.process, remote.log = process, log
        yield remote
    finally:
        process.send_signal(signal.SIGTERM)
        try:
            process.wait(60)
        finally:
            process.kill()


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
