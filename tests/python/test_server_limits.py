"""What one request may cost, and that its cost falls on no other."""

import itertools
import json
import threading

import numpy as np
import pytest

from qmill._chat import masks
from qmill._engine import Sampling, Update
from qmill._server import limits, served
from qmill._server.apis.completions import CompletionWriter
from support.chats import scripted
from support.servers import HI, scripted_server, wait_until

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
ASK = {"messages": HI}
HUGE = "a b " * 200_000


def refusal(response):
    assert response.status == 400
    return response.json["error"]["message"]


def hold(monkeypatch, owner, name):
    """The first call of the method does its work, and returns once the second event is set."""
    method, entered, release = getattr(owner, name), threading.Event(), threading.Event()

    def held(*args):
        result = method(*args)
        if not entered.is_set():
            entered.set()
            assert release.wait(60)
        return result

    monkeypatch.setattr(owner, name, held)
    return entered, release


def test_biases_are_limited_in_number_and_to_the_vocabulary(server):
    many = dict.fromkeys(range(limits.BIASES + 1), 1)
    assert f"at most {limits.BIASES}" in refusal(server.fetch(CHAT, ASK | {"logit_bias": many}))
    for token in (server.engine.vocab_size, -1):
        assert "logit_bias" in refusal(server.fetch(CHAT, ASK | {"logit_bias": {token: 1}}))


def test_biases_of_requests_and_of_flags_are_finite():
    with scripted_server(scripted("hermes"), sampling=Sampling(logit_bias={5: -np.inf})) as server:
        server.fetch(CHAT, ASK)
        server.fetch(CHAT, ASK | {"logit_bias": {6: -1e39, 7: -3}})
        biases = [request.sampling.logit_bias for request in server.engine.requests]
        assert biases == [{5: -1e6}, {6: -1e6, 7: -3}]


def test_a_slow_submission_holds_up_no_other_and_loses_no_token(server, monkeypatch):
    entered, release = hold(monkeypatch, server.engine, "submit")
    slow = server.send(CHAT, ASK | {"n": 2})
    assert entered.wait(60)
    assert server.fetch(CHAT, ASK).status == 200
    release.set()
    choices = json.load(slow.getresponse())["choices"]
    assert [choice["message"]["content"] for choice in choices] == ["Yes", "Yes"]


def test_what_n_multiplies_is_limited(server, monkeypatch):
    body = {"prompt": [[7] * 1000] * 2, "n": 25, "logprobs": 20}
    assert "are 1050000, and at most" in refusal(server.fetch(TEXT, body | {"echo": True}))
    assert server.fetch(TEXT, body).status == 200
    monkeypatch.setattr(limits, "CHOICE_TOKENS", 49_999)
    assert "are 50000, and at most" in refusal(server.fetch(TEXT, body))


def test_writing_an_echo_holds_up_no_other_and_loses_no_token(server, monkeypatch):
    entered, release = hold(monkeypatch, CompletionWriter, "whole_choice")
    server.engine.say("a", ends=False)
    slow = server.send(TEXT, {"prompt": "Say ", "echo": True, "stream": True})
    assert entered.wait(60)
    server.engine.finish()
    server.engine.say("Yes")
    assert server.fetch(CHAT, ASK).status == 200
    release.set()
    *events, done, _ = slow.getresponse().read().decode().split("\n\n")
    chunks = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    assert [(c["text"], c["finish_reason"]) for c in chunks] == [("Say a", None), ("", "stop")]
    assert done == "data: [DONE]"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"content": HUGE, "with_pieces": True}),
        ("/tokenize", {"messages": [{"role": "user", "content": HUGE}]}),
        ("/detokenize", {"tokens": [7] * 300_000}),
        ("/v1/messages/count_tokens", {"messages": [{"role": "user", "content": HUGE}]}),
        (CHAT, {"messages": [*HI, {"role": "assistant", "content": HUGE}, *HI]}),
        (
            CHAT,
            ASK | {"tools": [{"type": "function", "function": {"name": "f", "description": HUGE}}]},
        ),
        (CHAT, ASK | {"chat_template_kwargs": {"documents": [HUGE]}}),
    ],
)
def test_huge_text_is_refused_wherever_it_is(server, monkeypatch, path, body):
    monkeypatch.setattr(served, "_ALWAYS_COUNTED", 0)
    assert f"over {4 * server.engine.context} tokens" in refusal(server.fetch(path, body))


def test_text_beyond_the_context_is_still_counted(server):
    assert server.fetch("/tokenize", {"content": "a " * 5000}).json["count"] == 10_000


def test_slow_schemas_leave_threads_for_other_requests(monkeypatch):
    waiting, release = [], threading.Event()
    monkeypatch.setattr(masks._trials, "ask", lambda text: (waiting.append(text), release.wait(60)))
    bodies = ({"prompt": "a", "json_schema": {"const": n}} for n in itertools.count())
    with scripted_server(scripted("hermes"), max_queue=2 * limits.COMPILING) as server:
        slow = [server.send(TEXT, next(bodies)) for _ in range(limits.COMPILING)]
        wait_until(lambda: len(waiting) == len(slow))
        response = server.fetch(TEXT, next(bodies))
        assert (response.status, response.headers["retry-after"]) == (503, "1")
        assert server.fetch(CHAT, ASK).status == 200
        release.set()
        assert {connection.getresponse().status for connection in slow} == {200}
        assert server.fetch(TEXT, next(bodies)).status == 200


def test_a_grammar_over_its_budget_is_the_clients_fault(server, monkeypatch):
    def run_the_mask(id):
        del server.engine.running[id]
        bits = np.empty(-(-server.engine.vocab_size // 32), np.int32)
        with pytest.raises(ValueError, match="for each token") as refused:
            server.engine.requests[id].mask(None, bits)
        return Update(id, finish="error", error=str(refused.value))

    monkeypatch.setattr(masks, "_SECONDS_AHEAD", -1)
    monkeypatch.setattr(server.engine, "_advance", run_the_mask)
    body = ASK | {"json_schema": {"type": "string"}}
    assert "cannot be enforced" in refusal(server.fetch(CHAT, body))
