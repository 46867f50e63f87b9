"""Pages of other origins, and the dashboard behind nginx, in headless Chromium."""

import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from playwright.sync_api import expect

from devtools.rigs.browser import CHROMIUM, chromium
from devtools.rigs.nginx import NGINX, nginx
from devtools.rigs.server import Server

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH")

MANUAL = (Path(__file__).parents[3] / "docs/access.md").read_text()
PATIENCE_MS = 60_000

# What a page may send anywhere without asking first.
PAUSE_AND_FLUSH = """async (url) => {
    await fetch(`${url}/pause_generation`, {method: "POST", mode: "no-cors", body: "{}"});
    await fetch(`${url}/flush_cache`, {mode: "no-cors", referrerPolicy: "no-referrer"});
}"""
CHAT = """async ([url, fields]) => {
    const response = await fetch(`${url}/v1/chat/completions`, {
        method: "POST",
        headers: {"Content-Type": "application/json", Authorization: "Bearer none", "X-Sdk": "1"},
        body: JSON.stringify({messages: [{role: "user", content: "Hi"}], max_tokens: 3, ...fields}),
    });
    return [response.status, response.headers.get("X-Request-Id"), await response.text()];
}"""


class EmptyPage(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(b"<title>Elsewhere</title>")


@contextmanager
def serving_pages():
    with ThreadingHTTPServer(("127.0.0.1", 0), EmptyPage) as pages:
        threading.Thread(target=pages.serve_forever, args=[0.01]).start()
        try:
            yield pages.server_port
        finally:
            pages.shutdown()


@pytest.fixture(scope="module")
def page_port():
    with serving_pages() as port:
        yield port


@pytest.fixture(scope="module")
def page():
    with chromium() as browser:
        page = browser.new_page()
        page.set_default_timeout(PATIENCE_MS)
        yield page


@pytest.fixture(scope="module")
def allowing(hybrid, page_port):
    origins = f'["http://App.test:{page_port}/"]'
    with Server(hybrid, "--allowed-origins", origins, "--allowed-hosts", "llm.test") as server:
        yield server


def assert_harmless(page, server, url):
    server.generate(list(range(10, 50)), 1)
    server.wait_until_idle()
    cached = server.metric("pool_slots", state="cached")
    page.evaluate(PAUSE_AND_FLUSH, url)
    paused = server.get("/phase")["paused"]
    server.post("/continue_generation")  # other tests share the server
    assert not paused
    with page.expect_response(f"{url}/flush_cache") as followed:
        page.evaluate("(url) => { location = url; }", f"{url}/flush_cache")
    assert followed.value.status == 403
    page.wait_for_url(f"{url}/flush_cache")
    assert server.metric("pool_slots", state="cached") == cached > 0


@pytest.mark.parametrize("name", ["other.test", "127.0.0.1"])
def test_a_page_from_another_origin_cannot_pause_a_default_server(page, page_port, smollm, name):
    page.goto(f"http://{name}:{page_port}")
    assert_harmless(page, smollm, smollm.url)
    assert smollm.metric("http_requests_total", route="/pause_generation", status="403") > 0


def test_a_page_whose_name_points_at_loopback_reads_nothing(page, smollm):
    assert page.goto(smollm.url.replace("127.0.0.1", "other.test") + "/server_info").status == 403
    assert "answered 403 on /server_info: the host other.test:" in smollm.log


def test_a_link_from_another_page_opens_the_dashboard(page, page_port, smollm):
    page.goto(f"http://other.test:{page_port}")
    page.evaluate("(url) => { location = url; }", f"{smollm.url}/dashboard")
    expect(page.locator("#model")).to_have_text(smollm.model, timeout=PATIENCE_MS)


def test_a_page_can_chat_once_it_is_allowed(page, page_port, allowing):
    page.goto(f"http://app.test:{page_port}")
    status, rid, events = page.evaluate(CHAT, [allowing.url, {"stream": True}])
    assert status == 200 and rid in events and events.endswith("data: [DONE]\n\n")
    status, _, error = page.evaluate(CHAT, [allowing.url, {"temperature": -1}])
    assert status == 400 and "temperature" in error

    page.goto(f"http://other.test:{page_port}")
    with pytest.raises(Exception, match="Failed to fetch"):
        page.evaluate(CHAT, [allowing.url, {}])
    # To a name that is neither HTTPS nor localhost, a browser does not say where a link was.
    assert_harmless(page, allowing, allowing.url.replace("127.0.0.1", "llm.test"))


@pytest.mark.skipif(NGINX is None, reason="nginx is not on PATH")
@pytest.mark.parametrize(
    ("name", "header"),
    [("llm.test", "Host"), ("llm.test", "X-Forwarded-Host"), ("127.0.0.1", "X-Unused")],
)
def test_the_dashboard_works_behind_the_manuals_nginx(page, page_port, allowing, name, header):
    block = re.search(r"```nginx\n(.*?)```", MANUAL, re.DOTALL)[1]
    block = block.replace("http://127.0.0.1:30000", allowing.url).replace("Host", header)
    with nginx(block) as port:
        url = f"http://{name}:{port}/llm"
        page.goto(f"{url}/dashboard")
        expect(page.locator("#model")).to_have_text(allowing.model, timeout=PATIENCE_MS)
        page.get_by_label("Max tokens").fill("3")
        page.get_by_label("Prompt", exact=True).fill("Hello")
        page.keyboard.press("Control+Enter")
        expect(page.locator("#outcome")).to_contain_text("finish", timeout=PATIENCE_MS)
        page.goto(f"http://other.test:{page_port}")
        assert_harmless(page, allowing, url)
