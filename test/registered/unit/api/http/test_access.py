import re

import pytest

pytestmark = pytest.mark.anyio

OPEN = {"/health", "/health_generate", "/metrics", "/dashboard"}
CONTROL = {"phase_flip", "abort_request", "pause_generation", "continue_generation", "flush_cache"}


def bearer(key):
    return {"Authorization": f"Bearer {key}".encode()}


async def rejections(rig, headers):
    """By path, for every route that the server documents. No body is good enough to be run."""
    document = await rig.http.get("/openapi.json", headers=bearer("admin"))
    found = {}
    for path, operations in document.json()["paths"].items():
        for method in operations:
            url = re.sub("{.*}", "model", path)
            reply = await rig.http.request(method, url, headers=headers, content=b"[")
            status = reply.status_code if reply.status_code in (401, 403) else None
            assert found.setdefault(path, status) == status
    return {path: status for path, status in found.items() if status}, found.keys()


@pytest.fixture
async def serve(unbooted, tokenizer):
    async def boot(**keys):
        await unbooted.boot(tokenizer, **keys)
        unbooted.scheduler.fail("commands end at once")
        return unbooted

    return boot


async def test_each_route_needs_its_key(serve):
    rig = await serve(api_key="clé", admin_api_key="admin")
    for headers in {}, bearer("cl"), bearer(""), {"Authorization": "Basic admin"}:
        refused, paths = await rejections(rig, headers)
        assert refused == dict.fromkeys(paths - OPEN, 401)
    for headers in bearer("clé"), {"x-api-key": "clé".encode()}:
        assert (await rejections(rig, headers))[0] == {f"/{name}": 403 for name in CONTROL}
    for headers in {"authorization": "bearer admin"}, {"x-api-key": "admin"}:
        assert (await rejections(rig, headers))[0] == {}
    for path in "/openapi.json", "/nowhere":
        reply = await rig.http.get(path)
        assert (reply.status_code, reply.json()["error"]["code"]) == (401, "invalid_api_key")


async def test_without_an_admin_key_the_api_key_opens_everything(serve):
    rig = await serve(api_key="admin")
    refused, paths = await rejections(rig, {})
    assert refused.keys() == paths - OPEN
    assert (await rejections(rig, bearer("admin")))[0] == {}


async def test_an_admin_key_alone_guards_only_what_changes_the_server(serve):
    rig = await serve(admin_api_key="admin")
    assert (await rejections(rig, {}))[0] == {f"/{name}": 401 for name in CONTROL}
