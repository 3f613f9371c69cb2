"""A chat template renders as in transformers, and within limits."""

import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from qmill._text import load_tokenizer
from qmill._text import template as templates
from qmill._text.template import render

DOUBLED = (
    "{%% set n = namespace(x=%s) %%}{%% for _ in range(60) %%}{%% set n.x = %s %%}{%% endfor %%}"
)


def test_a_templates_constructs_render_as_in_transformers():
    template = """{% set ns = namespace(n=0) %}
    {% macro tag(name) %}<{{ name | upper }}>{{ caller() }}{% endmacro %}
    {% for m in messages if m.role != 'system' %}
        {% set ns.n = ns.n + loop.index0 % 2 * 3 %}
        {% set body | trim | title %} {{ m.content ~ '!' }} {% endset %}
        {% set body %}({{ body }}){% endset %}
        {% call tag(m.role) %}{% filter upper %}{{ body | tojson }}{% endfilter %}{% endcall %}
        {% if loop.last %}{% generation %}{{ ns.n }}{% endgeneration %}{% break %}{% endif %}
    {% else %}none{% endfor %}"""
    messages = [{"role": role, "content": "é <a>"} for role in ("system", "user", "assistant")]
    (expected,), _ = render_jinja_template([messages], chat_template=template)
    assert render(template, {"messages": messages}) == expected


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception.__globals__.json }}", "unsafe"),
        ("{{ (cycler | attr('__init__')).__globals__ }}", "unsafe"),
        ("{{ ('{0.__globals__[json]}' | attr('format'))(strftime_now) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% for %}", "chat template failed"),
    ],
)
def test_a_template_is_confined_and_its_failure_named(folder, template, message):
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(ValueError, match=message):
        load_tokenizer(folder).encode_prompt("Hi", raw=False)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for a in 'a' * 99999 %}{% for b in 'b' * 99999 %}{% endfor %}{% endfor %}", "seconds"),
        ("{{ 9 ** (9 ** 9) }}", "seconds"),
        ("{{ lipsum(10**8) | length }}", "seconds"),
        (DOUBLED % ("[]", "[n.x, n.x]") + "{{ n.x }}", "seconds"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'a'.ljust(900000000) }}", "memory"),
        ("{{ '%900000000d' % 1 }}", "memory"),
        (DOUBLED % ("'a'", "n.x ~ n.x"), "memory"),
        ("{% for a in 'ab' %}{{ a * 20000000 }}{% endfor %}", "characters"),
    ],
)
def test_a_template_that_runs_away_is_stopped(monkeypatch, template, message):
    hasty = dataclasses.replace(templates._sandbox, max_seconds=0.1 if message == "seconds" else 5)
    monkeypatch.setattr(templates, "_sandbox", hasty)
    with pytest.raises(ValueError, match=message):
        render(template, {})
    assert render("{{ a }}", {"a": 1}) == "1"
    templates._sandbox.reset()


def test_threads_get_their_own_replies():
    with ThreadPoolExecutor(8) as threads:
        texts = threads.map(lambda n: render("{{ n }}", {"n": n}), range(200))
        assert list(texts) == list(map(str, range(200)))


def test_a_forked_child_leaves_its_parents_processes_alone():
    render("", {})
    before = [sandbox.process for sandbox in templates._sandbox._idle]
    if (child := os.fork()) == 0:
        try:
            os._exit(bool(templates._sandbox._idle) or render("child", {}) != "child")
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert render("parent", {}) == "parent"
    assert all(process.poll() is None for process in before)


def test_a_process_that_was_killed_while_idle_is_replaced():
    render("", {})
    for sandbox in templates._sandbox._idle:
        sandbox.process.kill()
        sandbox.process.wait()
    assert render("again", {}) == "again"
