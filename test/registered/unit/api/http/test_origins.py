"""Which `Origin` and `Host` are served. `e2e/test_browsers.py` has a real browser send them."""

import pytest

from launcher.config.parser import parse_config
from launcher.serve.readiness import _allowed_hosts
from runtime.errors import BootError

pytestmark = pytest.mark.anyio

HERE = "127.0.0.1:30000"
CHROME = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140"
POWERSHELL = "Mozilla/5.0 (Windows NT 10.0; Microsoft Windows 10.0.19045; en-US) PowerShell/7.4.1"


@pytest.fixture
async def serve(unbooted, tokenizer):
    """Returns a function that says whether a request gets past the checks."""

    async def boot(*flags):
        config = parse_config(["m", *flags])
        origins, hosts = config.allowed_origins or (), await _allowed_hosts(config)
        await unbooted.boot(tokenizer, allowed_origins=origins, allowed_hosts=hosts)
        unbooted.scheduler.fail("commands end at once")

        async def served(route, host=HERE, **headers):
            headers = {name.replace("_", "-"): value for name, value in headers.items()}
            reply = await unbooted.http.request(*route.split(), headers={"host": host, **headers})
            return reply.status_code != 403

        return served

    return boot


async def test_no_route_serves_a_foreign_origin(rig):
    rig.scheduler.fail("commands end at once")
    paths = (await rig.http.get("/openapi.json")).json()["paths"]
    headers = {"Origin": "https://other.example", "Access-Control-Request-Method": "POST"}
    for path, methods in paths.items():
        for method in *methods, "options":
            reply = await rig.http.request(method, path, headers=headers)
            assert reply.status_code == 403, (method, path)
            assert "--allowed-origins" in reply.json()["error"]["message"]
            assert "access-control-allow-origin" not in reply.headers


async def test_only_the_servers_own_origin_is_served_by_default(serve):
    served, pause = await serve(), "POST /pause_generation"
    assert await served(pause)
    assert await served(pause, origin=f"http://{HERE}")
    assert await served(pause, "localhost:443", origin="https://localhost")
    assert await served(pause, origin="https://llm.example", sec_fetch_site="same-origin")
    for origin in (
        *("null", "", "http://127.0.0.1", "http://127.0.0.1:3000", "http://localhost:30000"),
        *(f"http://{HERE}.other.example", f"app://{HERE}", f"http://other.example/{HERE}"),
    ):
        assert not await served(pause, origin=origin), origin
    assert not await served(pause, origin=f"https://{HERE}", sec_fetch_site="cross-site")
    assert not await served(pause, origin="http://a.example", x_forwarded_host="a.example")


async def test_a_link_may_read_but_not_change_the_server(serve):
    served, flush = await serve(), "GET /flush_cache"
    for site in "cross-site", "same-site":
        assert not await served(flush, sec_fetch_site=site)
        assert await served("GET /dashboard", sec_fetch_site=site)
    assert not await served(flush, user_agent=CHROME)
    assert await served(flush, user_agent=CHROME, sec_fetch_site="none")  # typed into the bar
    assert await served("POST /flush_cache", user_agent=CHROME)
    assert await served(flush, user_agent=POWERSHELL)
    assert await served(flush, user_agent="node", sec_fetch_mode="cors")


async def test_a_loopback_listener_serves_only_loopback_names_and_allowed_ones(serve):
    served = await serve("--allowed-hosts", "LLM.example:8443, *.corp.example,fd00::1")
    for host in (
        *("localhost", "LOCALHOST.:80", "app.localhost:1", "127.8.9.1", "[::1]:30000", "0.0.0.0:1"),
        *("[::ffff:127.0.0.1]", "llm.example", "a.b.corp.example:443", "[fd00::1]:80", ""),
    ):
        assert await served("GET /server_info", host), host
    for host in (
        *("other.example", "localhost.other.example", "127.0.0.1.other.example", "notlocalhost"),
        *("xcorp.example", "a.llm.example", "10.1.2.3:30000", "[::1", "localhost:x", "a@localhost"),
    ):
        assert not await served("GET /server_info", host), host
    for probe in "GET /health", "GET /health_generate", "GET /metrics":
        assert await served(probe, "10.1.2.3:30000") and await served(probe, "[fd00::7]:30000")
        assert not await served(probe, "other.example")


@pytest.mark.parametrize("flags", ["--host 0.0.0.0", "--api-key k", "--allowed-hosts *"])
async def test_any_name_is_served_where_loopback_is_not_the_guard(serve, flags):
    served = await serve(*flags.split())
    assert await served("GET /server_info", "llm.example", origin="https://llm.example")
    assert not await served("GET /server_info", "llm.example", origin="https://other.example")


@pytest.mark.parametrize("allowed", ["https://app.example", "*"])
async def test_an_allowed_page_needs_no_key_to_ask_and_can_read_a_rejection(
    unbooted, tokenizer, allowed
):
    await unbooted.boot(tokenizer, allowed_origins=(allowed,), api_key="k")
    origin = {"Origin": "https://app.example"}
    asked = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "x-api-key, anthropic-version",
        "Access-Control-Request-Private-Network": "true",
    }
    preflight = await unbooted.http.options("/v1/messages", headers=origin | asked)
    rejection = await unbooted.http.post("/v1/messages", headers=origin)
    assert (preflight.status_code, rejection.status_code) == (200, 401)
    assert preflight.headers["access-control-allow-headers"] == "x-api-key, anthropic-version"
    for reply in preflight, rejection:
        assert reply.headers["access-control-allow-origin"] == "https://app.example"


def test_the_lists_are_read_as_people_write_them(tmp_path):
    meant = ("https://app.example", "http://[::1]:5173", "http://xn--bcher-kva.example", "app://x")
    written = ["HTTPS://App.example:443/", "http://[::1]:5173", "http://bücher.example", "app://x"]
    (file := tmp_path / "server.yaml").write_text("allowed_origins:\n - " + "\n - ".join(written))
    for flags in (
        ["--allowed-origins", ", ".join(written) + ","],
        ["--allowed-origins", str(written).replace("'", '"')],
        ["--config", str(file)],
    ):
        assert parse_config(["m", *flags]).allowed_origins == meant
    hosts = parse_config(["m", "--allowed-hosts", "[::1]:80,https://llm.example/v1"]).allowed_hosts
    assert hosts == ("::1", "llm.example")
    assert parse_config(["m", "--allowed-origins", "[]"]).allowed_origins == ()


@pytest.mark.parametrize(
    "flag",
    [
        *("origins=localhost:5173", "origins=https://app.example/chat", "origins=[1]"),
        *("origins=https://*.example.com", "origins=http://localhost:*", "origins=[http://a]"),
        *("hosts=10.0.0.0/8", "hosts=a*.example", "hosts=a b"),
    ],
)
def test_a_name_that_could_never_match_is_refused(flag):
    with pytest.raises(BootError, match=r"^--allowed-\w+ .*; give "):
        parse_config(["m", f"--allowed-{flag}"])
