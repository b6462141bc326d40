import openai
import pytest

from tests.support import scripted
from tests.support.server import run, serving
from tests.support.wire import CHAT, error

KEY = {"Authorization": "Bearer s3cret"}
APP = "https://app.example"


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    config = scripted.config(f'cors_origins = ["{APP}/"]')
    with serving(tmp_path_factory.mktemp("guarded"), config, "--api-key", "s3cret") as server:
        yield server


def test_the_key_guards_every_route_but_health(guarded):
    paths = guarded.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    others = ["/docs/other.js", "/nowhere", "/health/", "/health/%2e%2e/metrics"]
    for method, path in routes + [("get", path) for path in others]:
        response = guarded.http.request(method, path)
        if path == "/health":
            assert response.json() == {"status": "ok"}
        elif path in ("/", "/generate", "/generate_stream"):
            assert response.status_code == 401
            assert set(response.json()) == {"error", "error_type"}
        elif path.startswith("/v1/messages"):
            assert response.status_code == 401
            assert response.json()["error"]["type"] == "authentication_error"
        elif path == "/api/version":
            assert set(response.json()) == {"version"}
        elif path.startswith("/api/"):
            assert response.status_code == 401
            assert "Bearer KEY" in response.json()["error"]
        else:
            assert error(response, 401)["code"] == "invalid_api_key"


@pytest.mark.parametrize("value", [b"Bearer s3cre", b"Bearer s3crets", b"s3cret", b"Bearer \xe9"])
def test_a_wrong_key_is_refused(guarded, value):
    error(guarded.http.get("/v1/models", headers={"Authorization": value}), 401)


def test_the_right_key_is_accepted_under_any_host_and_never_logged(guarded):
    client = guarded.client.with_options(api_key="s3cret", default_headers={"Host": "box.example"})
    assert [model.id for model in client.models.list()] == ["script"]
    with pytest.raises(openai.AuthenticationError):
        guarded.client.models.list()
    assert "s3cret" not in guarded.log


def test_cors_lets_a_listed_origin_in_and_read_errors(guarded):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-a"}
    preflight = guarded.http.options(CHAT, headers=asking | {"Origin": APP})
    assert (preflight.status_code, preflight.headers["access-control-allow-origin"]) == (200, APP)
    assert guarded.http.post(CHAT, headers={"Origin": APP}).headers["access-control-allow-origin"]
    foreign = guarded.http.get("/v1/models", headers=KEY | {"Origin": "https://other.example"})
    assert "access-control-allow-origin" not in foreign.headers


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:1", "127.0.0.1:80", "[::1]:8000"])
def test_without_a_key_any_token_works_on_loopback(script, host):
    headers = {"Host": host, "Origin": f"http://{host}", "Authorization": "Bearer whatever"}
    assert script.http.get("/v1/models", headers=headers).status_code == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "evil.example"},
        {"Host": "localhost.evil.example"},
        {"Host": "127.0.0.1.evil.example", "Origin": "http://127.0.0.1.evil.example"},
        {"Host": "[broken"},
        {"Origin": "https://evil.example"},
        {"Origin": "http://localhost:1"},
        {"Origin": "null"},
    ],
)
def test_without_a_key_a_foreign_host_or_origin_is_refused(script, headers):
    assert (
        next(iter(headers)) in error(script.http.get("/v1/models", headers=headers), 403)["message"]
    )


def test_without_a_key_another_sites_image_or_link_loads_no_model(tmp_path):
    with serving(tmp_path, scripted.config(model="preload = false")) as server:
        for headers in ({"Sec-Fetch-Site": site} for site in ("cross-site", "same-site")):
            refusal = error(server.http.get("/tokenizer_info", headers=headers), 403)
            assert (refusal["code"], server.workers) == ("origin_not_allowed", [])
            assert server.http.get("/", headers=headers).is_success
        for own in ("none", "same-origin"):
            assert server.http.get("/tokenizer_info", headers={"Sec-Fetch-Site": own}).is_success


def test_another_address_needs_a_key_or_no_auth(tmp_path):
    result = run("serve", "--host", "0.0.0.0", home=tmp_path)
    assert result.returncode == 1
    assert "--api-key" in result.stderr
    assert "--no-auth" in result.stderr


def test_no_auth_accepts_any_host_but_only_listed_origins(tmp_path):
    with serving(tmp_path, scripted.config(), "--no-auth", HEARTHGATE_CORS_ORIGINS=APP) as server:
        assert server.http.get("/v1/models", headers={"Host": "box", "Origin": APP}).is_success
        error(server.http.get("/v1/models", headers={"Origin": "https://evil.example"}), 403)


def test_a_path_cannot_forge_a_log_line(script):
    script.record(script.http.get("/x%0Aforged").headers["x-request-id"])
    assert 'path="/x\\nforged"' in script.log
