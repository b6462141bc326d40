import json
import signal
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from tests.support.accounts import new_key
from tests.support.metrics import scrape
from tests.support.scripted import say
from tests.support.server import wait_for
from tests.support.wire import complete


def test_metrics_follow_requests_the_cache_and_the_worker(start):
    settings = "max_running = 2\ncontext = 400\ncache_tokens = 400"
    with start("public_metrics = true", settings) as server:
        holder = new_key(server)

        def read(*names):
            found = scrape(server)
            return [found[name, "script"] for name in names]

        [warm_up] = read("cache_parked_tokens")
        usage = [holder.ask("abc").json()["usage"] for _ in range(2)][-1]
        prompt = usage["prompt_tokens"]
        assert read("prompt_tokens_total", "cached_tokens_total") == [2 * prompt, prompt - 1]
        assert read("completion_tokens_total", "cache_hit_ratio") == [8, (prompt - 1) / 2 / prompt]
        assert read("time_to_first_token_seconds_count", "time_per_token_seconds_count") == [2, 2]
        assert read("cache_parked_tokens", "cache_capacity_tokens") == [warm_up + prompt + 3, 400]
        assert scrape(server)["requests_total", "/v1/chat/completions", "200"] == 2

        with holder.stream("x" * 99), holder.stream("x" * 99), holder.stream("x" * 99):
            wait_for(lambda: read("requests_active", "requests_queued") == [2, 1])
            assert read("cache_running_tokens")[0] > 0
        # Prompts of one request are sure to run together, and these outgrow the cache.
        complete(holder, [say(letter * 70, 0.01) for letter in "ab"])
        assert read("preemptions_total")[0] > 0
        assert read("requests_active", "requests_queued", "cache_running_tokens") == [0, 0, 0]

        holder.ask("☠")
        wait_for(lambda: read("worker_restarts_total") == [1])
        assert scrape(server)["model_requests_total", "script", "failed"] == 1


def test_requests_cannot_add_labels(team, admin):
    def series_after(word):
        holder = new_key(team)
        for path in (f"/{word}", f"/v1/models/{word}"):
            holder.http.get(path)
        holder.ask(model=word)
        holder.ask(user=word)
        scrape(admin)
        return set(scrape(admin))

    assert series_after("first") == series_after("second")


def test_each_request_has_one_line_of_text(team):
    holder = new_key(team, name='x status=1 "')
    request_id = holder.ask("abc", 0.01).headers["x-request-id"]
    line = team.record(request_id)
    assert line.items() >= {"key": holder.name, "status": "200", "completion": "4"}.items()
    assert float(line["ms"]) > float(line["first_token_ms"]) + 2 * float(line["ms_per_token"]) > 30
    assert team.log.count(request_id) == 1
    refused = team.record(team.http.get("/v1/models").headers["x-request-id"])
    assert (refused["status"], refused["error"]) == ("401", "invalid_api_key")


def test_the_log_can_be_json(start):
    with start('log_format = "json"') as server:
        request_id = new_key(server).ask("abc").headers["x-request-id"]
        wait_for(lambda: request_id in server.log)
        lines = [json.loads(line) for line in server.log.splitlines() if line.startswith("{")]
    assert "loading" in lines[0]["message"]
    assert lines[-1].items() >= {"id": request_id, "status": 200, "completion": 4}.items()
    assert lines[-1].keys() >= {"time", "level", "ms", "ms_per_token"}


def test_spans_follow_the_genai_conventions_and_hold_no_text(start):
    bodies = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            bodies.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()

    trace = "ab" * 16
    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        with start(f'otlp_endpoint = "http://127.0.0.1:{collector.server_port}"') as server:
            holder = new_key(server)
            holder.http.headers["traceparent"] = f"00-{trace}-{'cd' * 8}-01"
            reply = holder.ask("zebra", max_tokens=50).json()
            holder.ask("☹", stream=True)
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(60) == 0
        collector.shutdown()
    exported = ExportTraceServiceRequest.FromString(b"".join(bodies)).resource_spans
    good, bad = [span for each in exported for span in each.scope_spans[0].spans]
    assert (good.name, good.trace_id.hex(), good.status.code) == ("chat chat", trace, 0)
    values = {each.key: each.value for each in good.attributes}
    assert {name for name in values if name.startswith("gen_ai")} < {
        value for value in vars(gen_ai_attributes).values() if isinstance(value, str)
    }
    assert values["gen_ai.usage.input_tokens"].int_value == reply["usage"]["prompt_tokens"]
    assert values["gen_ai.response.id"].string_value == reply["id"]
    assert values["gen_ai.response.finish_reasons"].array_value.values[0].string_value == "stop"
    assert bad.status.code == bad.status.STATUS_CODE_ERROR
    assert not any(b"zebra" in body or b"[say" in body for body in bodies)
