"""Adding and removing a server's models."""

from urllib.parse import quote

from tests.support.accounts import ADMIN, Holder


def admin_of(server):
    return Holder(server, ADMIN)


def add(admin, id_, source="x/y", **settings):
    body = {"id": id_, "source": source, "backend": "scripted", "lookup": False} | settings
    return admin.http.post("/admin/models", json=body)


def remove(admin, name, **query):
    return admin.http.delete(f"/admin/models/{quote(name, safe='')}", params=query)


def names(admin):
    return [each["id"] for each in admin.http.get("/v1/models").json()["data"]]


def status(admin, name):
    return admin.http.get(f"/admin/models/{name}").json()


def pids(server):
    return {worker.pid for worker in server.workers}


def save_adapter(folder):
    """The scripted model reads nothing of it."""
    folder.mkdir(parents=True)
    (folder / "adapter_config.json").write_text("{}")
    (folder / "adapter_model.safetensors").touch()
