"""Who may use the server, its limits, and how requests and the server itself end."""

import codecs
import concurrent.futures
import json
import logging
import socket
import threading

import anthropic
import openai
import pytest

from qmill._chat import Chat, Reply
from qmill._server import Access, bind, dispatcher, limits, resolve
from qmill._server.app import BODIES
from support.chats import scripted
from support.servers import HI, scripted_server, wait_until

CHAT = "/v1/chat/completions"
ASK = {"messages": HI}
STREAM = {"messages": HI, "stream": True}
KEY = "s3cret-ключ"


def own_server(**options):
    return scripted_server(scripted("hermes"), **options)


def test_each_key_has_its_own_partition_of_the_cache():
    with own_server(access=Access(keys=["first", "second"])) as server:
        for key in ("first", "second", "first"):
            assert server.fetch(CHAT, ASK, {"x-api-key": key}).status == 200
        first, second, again = (request.cache_partition for request in server.engine.requests)
        assert first == again != second


def test_only_health_and_the_page_need_no_key():
    with own_server(access=Access(keys=[KEY, "second"])) as server:
        assert [server.fetch(path).status for path in ("/", "/health")] == [200, 200]
        for path in [*BODIES, "/metrics", "/v1/models", "/models", "/openapi.json", "/health/x"]:
            assert server.fetch(path, ASK if path in BODIES else None).status == 401
        for offer, status in [
            ({"Authorization": f"Bearer {KEY}".encode()}, 200),
            ({"Authorization": "bearer second", "Host": "llm.example"}, 200),
            ({"Authorization": "Bearer unused", "x-api-key": "second"}, 200),
            ({"Authorization": "Bearer secon"}, 401),
            ({"Authorization": "Bearer "}, 401),
            ({"x-api-key": b"\xff"}, 401),
        ]:
            assert server.fetch(CHAT, ASK, offer).status == status
        assert server.anthropic("second").messages.create(model="m", max_tokens=9, messages=HI)
        with pytest.raises(openai.AuthenticationError):
            server.openai("wrong").models.list()
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            server.anthropic("wrong").messages.create(model="m", max_tokens=9, messages=HI)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9931", "Origin": "http://localhost:9931"}, 200),
        ({"Host": "[::1]:9931"}, 200),
        ({"Host": "LocalHost."}, 200),
        ({"Origin": "https://elsewhere.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:9931", "Origin": "http://localhost:3000"}, 403),
        ({"Host": "elsewhere.example:9931", "Origin": "http://elsewhere.example:9931"}, 403),
        ({"Host": "localhost.elsewhere.example"}, 403),
        ({"Host": "127.0.0.1.elsewhere.example"}, 403),
        ({"Host": "192.0.2.1"}, 403),
    ],
)
def test_a_foreign_page_cannot_use_a_keyless_server(server, headers, status):
    for response in (server.fetch(CHAT, ASK, headers), server.fetch("/v1/models", None, headers)):
        assert response.status == status
        assert "access-control-allow-origin" not in response.headers


def test_flags_allow_a_host_and_an_origin():
    site = "https://app.example"
    with own_server(access=Access(origins=[site], hosts=["mill.example"], exposed=True)) as server:
        preflight = {"Origin": site, "Access-Control-Request-Method": "POST"}
        preflight["Access-Control-Request-Headers"] = "authorization, content-type"
        assert server.fetch(CHAT, None, preflight, "OPTIONS").status == 200
        response = server.fetch(CHAT, ASK, {"Origin": site, "Host": "mill.example:80"})
        assert (response.status, response.headers["access-control-allow-origin"]) == (200, site)
        assert server.fetch(CHAT, ASK, {"Host": "192.0.2.1:9931"}).status == 200
        assert server.fetch(CHAT, ASK, {"Host": "other.example"}).status == 403
        assert server.fetch(CHAT, ASK, {"Origin": "https://other.example"}).status == 403


def test_the_log_holds_no_prompt_answer_or_key(caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    private = {"messages": [{"role": "user", "content": "s3cret"}]}
    with own_server(access=Access(keys=["s3cret"])) as server:
        server.engine.say("s3cret")
        server.fetch(f"{CHAT}?key=s3cret", private, {"x-api-key": "s3cret"})
        server.fetch(CHAT, {"messages": "s3cret"}, {"x-api-key": "s3cret"})
        monkeypatch.setattr(Chat, "prepare", lambda _, query: {}[query.prompt[0]["content"]])
        assert server.fetch(CHAT, private, {"x-api-key": "s3cret"}).status == 500
    assert f"{CHAT} 200" in caplog.text
    assert "KeyError" in caplog.text
    assert "s3cret" not in caplog.text


TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        (b"", 400, "JSON"),
        (b"[]", 400, "the body"),
        (b'{"temperature": NaN}', 400, "JSON"),
        (b'{"user": "\\ud83d"}', 400, "JSON"),
        (json.dumps(ASK).encode("utf-16"), 400, "UTF-8"),
        pytest.param(b'{"user":' + b"[" * 10**5, 400, "recursion limit", id="nesting"),
        pytest.param(b"[" + b"0," * limits.JSON_VALUES + b"0]", 413, "commas", id="values"),
        ({"messages": HI * (limits.MESSAGES + 1)}, 400, f"at most {limits.MESSAGES}"),
        (ASK | {"tools": [TOOL] * (limits.TOOLS + 1)}, 400, f"at most {limits.TOOLS}"),
        (ASK | {"stop": ["a"] * (limits.STOP_STRINGS + 1)}, 400, f"at most {limits.STOP_STRINGS}"),
        (ASK | {"stop": "a" * (limits.STOP_CHARACTERS + 1)}, 400, str(limits.STOP_CHARACTERS)),
        (ASK | {"n": limits.N + 1}, 400, str(limits.N)),
        (ASK | {"json_schema": {"enum": ["a" * 2**21]}}, 400, "schema"),
    ],
)
def test_a_bad_or_oversized_body_is_refused(server, body, status, named):
    response = server.fetch(CHAT, body)
    assert response.status == status
    assert named in response.json["error"]["message"]


def test_a_large_body_is_refused_before_it_is_read(server, monkeypatch):
    assert server.fetch(CHAT, b"", {"Content-Length": str(limits.BODY_BYTES + 1)}).status == 413
    monkeypatch.setattr(limits, "BODY_BYTES", 100)
    assert server.fetch(CHAT, iter([b" " * 60] * 2)).status == 413  # In chunks, with no length.


def test_a_body_that_never_ends_is_given_up(server, monkeypatch):
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.05)
    assert server.fetch(CHAT, b"{", {"Content-Length": "2"}).status == 408


def test_bodies_as_real_clients_send_them(server):
    assert server.fetch(CHAT, codecs.BOM_UTF8 + json.dumps(ASK).encode()).status == 200
    form = {"Content-Type": "application/x-www-form-urlencoded"}  # `curl -d`
    java = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    assert [server.fetch(CHAT, ASK, headers).status for headers in (form, java)] == [200, 200]


def test_an_unknown_path_or_method_has_the_apis_shape(server):
    assert "/v1/embeddings" in server.fetch("/v1/embeddings", ASK).json["error"]["message"]
    response = server.fetch("/v1/messages")
    assert (response.status, response.json["type"]) == (405, "error")


def test_a_full_queue_is_a_503_until_there_is_room():
    with own_server(max_queue=1) as server:
        server.engine.say(ends=False)
        held = [server.send(CHAT, STREAM) for _ in range(server.engine.sequences + 1)]
        wait_until(lambda: len(server.engine.running) == len(held))
        response = server.fetch("/v1/messages", ASK)
        assert (response.status, response.headers["retry-after"]) == (503, "1")
        assert response.json["error"]["type"] == "overloaded_error"
        assert server.fetch("/health").status == 200
        held.pop().close()
        server.engine.say("Yes")
        wait_until(lambda: server.fetch(CHAT, ASK).status == 200)


@pytest.mark.parametrize("body", [ASK, STREAM, STREAM | {"n": 3}])
def test_a_client_that_leaves_frees_its_requests(server, body):
    server.engine.say("So far", ends=False)
    connection = server.send(CHAT, body)
    wait_until(lambda: server.engine.running)
    connection.close()
    wait_until(lambda: not server.engine.running)


def test_a_client_that_does_not_read_holds_up_no_other():
    with own_server() as server:
        server.engine.say("a" * 2000, step=100)
        stuck = server.send(CHAT, STREAM | {"logprobs": True, "top_logprobs": 2, "n": 32})
        stuck.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        wait_until(lambda: server.engine.requests and not server.engine.running)
        assert server.fetch(CHAT, ASK).json["choices"][0]["message"]["content"] == "a" * 2000
        assert stuck.getresponse().read().endswith(b"data: [DONE]\n\n")


def test_a_slow_template_or_grammar_holds_up_no_other(server, monkeypatch):
    prepare, entered, release = Chat.prepare, threading.Event(), threading.Event()

    def slow_with_a_schema(chat, query):
        if query.json_schema:
            entered.set()
            release.wait(60)
        return prepare(chat, query)

    monkeypatch.setattr(Chat, "prepare", slow_with_a_schema)
    slow = server.send(CHAT, ASK | {"json_schema": {"type": "string"}})
    assert entered.wait(60)
    assert server.fetch(CHAT, ASK).status == 200
    release.set()
    assert slow.getresponse().status == 200


def test_a_bug_in_one_reply_fails_it_alone(server, monkeypatch):
    server.engine.say("So far", ends=False)
    other = server.send(CHAT, ASK)
    wait_until(lambda: server.engine.running)
    add = Reply.add
    monkeypatch.setattr(
        Reply, "add", lambda self, update: 1 / 0 if self.request.ignore_eos else add(self, update)
    )
    assert server.fetch(CHAT, ASK | {"ignore_eos": True}).status == 500
    server.engine.finish()
    assert other.getresponse().status == 200


def test_a_silent_stream_gets_pings(monkeypatch):
    monkeypatch.setattr(dispatcher, "PING_SECONDS", 0.01)
    with own_server() as server:
        server.engine.say(ends=False)
        assert server.send(CHAT, STREAM).getresponse().readline() == b": ping\n"


def refuses_connections(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) != 0


def test_stopping_lets_running_requests_finish():
    with own_server(grace=60) as server:
        server.engine.say("So far", ends=False)
        running = server.send(CHAT, ASK)
        wait_until(lambda: server.engine.running)
        server.stop()
        wait_until(lambda: refuses_connections(server))
        server.engine.finish()
        assert json.load(running.getresponse())["choices"][0]["message"]["content"] == "So far"
    assert server.error is None


@pytest.mark.parametrize("cause", ["deadline", "lost device"])
def test_requests_that_cannot_finish_are_told_so(cause):
    with own_server(grace=0.05) as server, concurrent.futures.ThreadPoolExecutor() as pool:
        server.engine.say("So far", ends=False)
        whole, streamed = (pool.submit(server.fetch, CHAT, body) for body in (ASK, STREAM))
        wait_until(lambda: len(server.engine.running) == 2)
        if cause == "deadline":
            server.stop()
        else:
            server.engine.failed = True
        server.thread.join(60)
        assert whole.result().status == 503
        assert streamed.result().text.splitlines()[-2].startswith('data: {"error"')
        assert not server.thread.is_alive()
        assert str(server.error) == ("None" if cause == "deadline" else "the device cpu is lost")


def test_a_taken_port_is_named(server):
    with pytest.raises(OSError, match=f"port {server.port}: Address already in use"):
        bind(resolve("localhost"), server.port)
