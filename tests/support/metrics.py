"""Reads a server's metrics, which also lets a test wait for a state instead of for a time."""

from prometheus_client.parser import text_string_to_metric_families

from tests.support.accounts import ADMIN, bearer
from tests.support.server import wait_for
from tests.support.wire import user


def scrape(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {
        (sample.name.removeprefix("hearthgate_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def wait_until_written(server, prompt, tokens=1):
    """Until the scripted model, which runs only this prompt, has written that many tokens."""
    counted = server.http.post("/tokenize", json={"messages": user(prompt)}, headers=bearer(ADMIN))
    least = counted.json()["count"] + tokens
    wait_for(lambda: scrape(server)["cache_running_tokens", "script"] >= least)
