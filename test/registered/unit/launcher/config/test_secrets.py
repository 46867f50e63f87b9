"""No command echoes a key or a password, whatever the slip."""

import json
import logging
import shlex
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socket import create_server

import httpx
import pytest

from devtools.rigs.server import free_port
from launcher.cli import main
from launcher.config.loading import config_from
from launcher.config.parser import parse_config
from runtime.errors import BootError

SECRET = "s3cret9"

# HOST stands for a closed port of this machine.
COMMANDS = ["serve m", "plan m --card l4", "bench HOST", "verify HOST", "store stats .", ""]
SLIPS = [
    *("--api-key -KEY", "--api-key -hKEY", "--api_key -KEY", "--admin-api-key -KEY"),
    *("--api-key --KEY", "--api-key=-KEY", "--api-key first KEY", "--api-key first -KEY"),
    *("--api-key = KEY", "--api-key= KEY", "--api-keyKEY", "--api-key:KEY", "'--api-key KEY'"),
    *("--apikey KEY", "--apikey -KEY", "--apikey --KEY", "--apikey=KEY", "--hf-token -KEY"),
    *("-k KEY", "-kKEY", "\u2014api-key KEY", "api_key=KEY", "--model 'm --api-key KEY'"),
]
URLS = [
    *("redis://:KEY@HOST", "redis://me:a@KEY/b#c?KEY@HOST/0", "redis://:a KEY@HOST", "me:KEY@HOST"),
    *("redis://HOST?password=a@KEY", "unix:///a?db=1&PASSWORD=KEY", "redis://HOST?pass%77ord=KEY"),
    *(":KEY@HOST", '"redis://:KEY@HOST"', "HOST,password=KEY", "http://KEY@HOST"),
    *("http://me:KEY@HOST/v1?key=KEY", "ftp://me:a KEY@HOST", "http://me:KEY@HOST:99999"),
]


@pytest.fixture
def output(capsys, caplog, monkeypatch, tmp_path):
    """Runs `flipserve`, which must fail, and returns all that it said. No server ever starts."""
    monkeypatch.chdir(tmp_path)

    def stop(config):
        raise BootError(f"started with {config}")

    monkeypatch.setattr("launcher.serve.server.serve", stop)
    monkeypatch.setattr(
        "launcher.tools.plan.command.answer", lambda question: stop(question.config)
    )

    def run(*arguments):
        host = f"127.0.0.1:{free_port()}"
        words = [each.replace("KEY", SECRET) for each in arguments]
        assert main([each.replace("HOST", host) for each in words]) == 1
        return "".join(capsys.readouterr()) + caplog.text

    return run


@pytest.mark.parametrize("command", COMMANDS)
def test_a_slip_near_a_key_does_not_print_it(output, command):
    name, *rest = command.split() or [None]
    for slip in map(shlex.split, SLIPS):
        for arguments in [*rest, *slip], [*slip, *rest]:
            said = output(*filter(None, [name]), *arguments)
            assert said.startswith("error: ") and SECRET not in said, arguments


def test_a_key_may_begin_with_a_dash():
    config = parse_config(["m", "--api-key", "-secret9", "--admin_api_key", "-h=x", "-tp", "2"])
    assert (config.api_key, config.admin_api_key, config.tp) == ("-secret9", "-h=x", 2)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--api-key --trust-remote-code", "--api-key has no value"),
        ("--api-key -tp 2", "--api-key has no value"),
        ("--pp 2 --canary true", "a stray argument follows --canary"),
        ("'--port 80'", "--port and its value are run together"),
        ("--api-keys a", r"unknown flag --api-key\.\.\. \(did you mean --api-key\?\)"),
        ("--frobnicate 1 --twiddle", "unknown flags --frobnicate, --twiddle"),
    ],
)
def test_a_slip_is_still_named(flags, said):
    with pytest.raises(BootError, match=said):
        parse_config(["m", *shlex.split(flags)])


@pytest.mark.parametrize(
    "command",
    [
        *("serve m --hicache-storage", "serve m --ray-address", "serve m --dist-init-addr"),
        *("serve m --host", "serve", "serve m --sparse-prefill-draft", "serve m --pp"),
        *("plan m --card l4 --hicache-storage", "store stats", "bench", "verify"),
    ],
)
def test_a_urls_credentials_are_not_printed(output, command, tmp_path):
    for url in URLS:
        assert SECRET not in output(*command.split(), url.replace("///a", f"//{tmp_path}/a")), url


def test_server_info_hides_the_secrets_and_keeps_the_address():
    for url in URLS:
        values = {"model": "m", "api_key": "KEY", "admin_api_key": "KEY", "hicache_storage": url}
        assert "KEY" not in json.dumps(config_from(values).public())
    shown = config_from({"model": "/a:b@c d", "hicache_storage": "redis://:KEY@cache:1/2"}).public()
    assert (shown["model"], shown["hicache_storage"]) == ("/a:b@c d", "redis://***@cache:1/2")


@pytest.mark.parametrize(
    "content",
    [
        *("api-key: *KEY", "api-key: !a!KEY", "api-key: !KEY! a", "api-key: &KEY a: &KEY b"),
        *("{api-key:KEY}", "{api-key: a,KEY}", "api-key KEY: 1", "api-key=KEY:", "apikeyKEY: 1"),
        *("port: 1\n  api-key:KEY", "model: m\n  admin-api-key KEY", "api-key: a\nKEY"),
        *("hicache-storage: ['redis://:a KEY@HOST']", "redis://:KEY@HOST: 1"),
    ],
)
def test_a_slip_in_a_file_does_not_print_a_key(output, tmp_path, content):
    (path := tmp_path / "server.yaml").write_text(content.replace("KEY", SECRET))
    said = output("serve", "m", "--config", str(path))
    assert "line " in said and SECRET not in said


@pytest.mark.parametrize("values", [{"config": {"api_key": SECRET}}, {"api_key": SECRET.encode()}])
def test_a_programs_slip_does_not_quote_a_key(values):
    with pytest.raises(BootError) as raised:
        config_from({"model": "m", **values})
    assert SECRET not in str(raised.value)


def test_the_hubs_retries_and_errors_hold_no_credentials(output, monkeypatch):
    def download(config):
        with httpx.Client(trust_env=False) as client:
            logging.getLogger("huggingface_hub.http").warning("HEAD http://me:%s@hub/m", SECRET)
            with create_server(("127.0.0.1", 0)) as hub, pytest.raises(httpx.HTTPError) as raised:
                url = f"http://127.0.0.1:{hub.getsockname()[1]}"
                client.get(url, headers={"Authorization": f"Bearer {SECRET}\v"})
        raise BootError(f"cannot download ({raised.value})")

    monkeypatch.setattr("launcher.serve.server.serve", download)
    said = output("serve", "m")
    assert "HEAD http://***@hub/m" in said and "Illegal header" in said and SECRET not in said


class QuotesTheKey(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        error = json.dumps({"error": {"message": f"Wrong key: {self.headers['Authorization']}."}})
        self.send_response(200 if self.path.startswith("/stream") else 500)
        self.end_headers()
        self.wfile.write((f"data: {error}\n\n" if "/stream" in self.path else error).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


def test_neither_another_servers_error_nor_a_report_holds_a_key(output):
    with ThreadingHTTPServer(("127.0.0.1", 0), QuotesTheKey) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        host = f"127.0.0.1:{server.server_port}"
        report = "--model m --requests 1 --json -"
        try:
            for line in (
                f"verify {host} --api-key KEY",
                f"bench {host} --api-key KEY",
                f"bench {host}/stream --api-key KEY {report}",
                f"""bench me:KEY@{host} {report} --extra-body '{{"api_key": "KEY"}}'""",
            ):
                said = output(*shlex.split(line))
                assert "Wrong key: B" in said and SECRET not in said, line
        finally:
            server.shutdown()
