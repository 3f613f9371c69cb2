"""The chat page, in Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from qmill._server import Access
from support.chats import FAMILIES, scripted
from support.servers import scripted_server, wait_until

MARKUP = "<script>document.title = 'ran'</script><img src=x onerror=\"document.title = 'ran'\">"


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_a_conversation_streams_and_stays_text(server, browser):
    page, addresses, errors = browser.new_page(), [], []
    page.on("request", lambda request: addresses.append(request.url))
    page.on("pageerror", lambda error: errors.append(error.message))
    page.goto(server.url)
    server.engine.say(FAMILIES["hermes"].write(f"Hm: {MARKUP}", MARKUP), ends=False)
    send(page, MARKUP)
    expect(page.locator(".assistant .content")).to_have_text(MARKUP)  # The answer is still open.
    expect(page.locator(".assistant .reasoning")).to_have_text(f"Hm: {MARKUP}")
    expect(page.locator(".user .content")).to_have_text(MARKUP)
    expect(page.locator(".assistant small")).to_contain_text("tokens/s")
    assert page.locator("main script, main img").count() == 0

    page.get_by_role("button", name="Stop").click()
    wait_until(lambda: not server.engine.running)
    server.engine.say("Yes")
    send(page, "Again?")
    expect(page.locator(".assistant .content").nth(1)).to_have_text("Yes")
    assert [message["content"] for message in server.engine.messages] == [MARKUP, MARKUP, "Again?"]
    assert (page.title(), errors) == ("qmill", [])
    assert all(address.startswith(server.url) for address in addresses)


def test_the_page_asks_for_the_key_and_shows_a_refusal(browser):
    with scripted_server(scripted("hermes"), Access(keys=["s3cret"]), context=200) as server:
        page = browser.new_page()
        page.goto(server.url)
        page.get_by_label("API key").fill("s3cret")
        page.get_by_role("button", name="Use key").click()
        expect(page.locator("#model")).to_have_text("mill")
        send(page, "long " * 50)
        expect(page.get_by_role("alert")).to_contain_text("prompt is too long")
        expect(page.get_by_label("Message")).to_have_value("long " * 50)
        send(page, "Hi")
        expect(page.locator(".assistant .content")).to_have_text("Yes")
