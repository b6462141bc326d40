"""Finding, fetching, listing and freeing a source's files, against a hub on loopback."""

import json
import shutil
from unittest.mock import Mock

import pytest
from huggingface_hub import constants, hf_hub_download

from backends.artifacts import hub, records, storage
from backends.artifacts.progress import Progress, reporting
from backends.artifacts.sources import Source
from backends.errors import LoadError
from tests.support.hub import REPO, hub_in_process

SHARDS = [f"model-0000{part}-of-00002.safetensors" for part in (1, 2)]
SPLIT = [f"UD-Q4_K_XL/m-UD-Q4_K_XL-0000{part}-of-00002.gguf" for part in (1, 2)]
FILES = {
    "config.json": "{}",
    "model.safetensors.index.json": json.dumps({"weight_map": dict(enumerate(SHARDS))}),
    **{name: name * 10 for name in [*SHARDS, *SPLIT, "m-Q4_K_M.gguf", "m-Q6_K.gguf"]},
}


def source(quant=None):
    return Source(REPO, quant)


@pytest.fixture
def repo(tmp_path):
    for name, text in FILES.items():
        (path := tmp_path / "repo" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return tmp_path / "repo"


@pytest.fixture
def asked(repo, tmp_path):
    with hub_in_process(repo, tmp_path / "cache") as requests:
        yield requests


def cached_bytes(tmp_path):
    return sum(path.stat().st_size for path in tmp_path.glob("cache/*/blobs/*"))


@pytest.mark.parametrize("is_local", [True, False])
def test_a_named_quantisation_is_taken_before_the_safetensors(repo, asked, tmp_path, is_local):
    def located(quant):
        return hub.locate(Source(str(repo) if is_local else REPO, quant), tmp_path)

    assert located("q4_k_m").read_text() == FILES["m-Q4_K_M.gguf"]
    assert located("ud-q4_k_xl").read_text() == located("q4_k_xl").read_text() == FILES[SPLIT[0]]
    assert not any("safetensors" in path for path in asked)
    assert (located("q5_k_m") / SHARDS[1]).exists()
    assert located(None) == located("q5_k_m")


def test_a_folder_whose_only_model_is_in_a_subfolder(repo, tmp_path):
    shutil.copytree(repo / "UD-Q4_K_XL", tmp_path / "own" / "UD-Q4_K_XL")
    assert hub.locate(Source(str(tmp_path / "own")), tmp_path) == tmp_path / "own" / SPLIT[0]
    (tmp_path / "own" / SPLIT[1]).unlink()
    with pytest.raises(LoadError, match="needs all 2 parts"):
        hub.locate(Source(str(tmp_path / "own")), tmp_path)


def test_a_config_and_a_size_are_known_before_the_weights(asked, tmp_path):
    folder = hub.describe(source(), tmp_path)
    assert hub.describe(source("q6_k"), tmp_path) is None
    assert hub.weights_bytes(source(), tmp_path) == sum(len(FILES[name]) for name in SHARDS)
    assert hub.weights_bytes(source("q4_k_xl"), tmp_path) == sum(len(FILES[n]) for n in SPLIT)
    assert {path.suffix for path in folder.iterdir()} == {".json"}
    assert hub.find_local(source(), tmp_path) is None
    assert hub.locate(source(), tmp_path) == hub.find_local(source(), tmp_path) == folder


def test_offline_only_a_whole_model_in_the_cache_is_used(asked, tmp_path, monkeypatch):
    for name in ["m-Q6_K.gguf", SPLIT[0], "config.json", "model.safetensors.index.json", SHARDS[0]]:
        hf_hub_download(REPO, name)
    last = hf_hub_download(REPO, SHARDS[1])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    asked.clear()
    assert hub.locate(source("q6_k"), tmp_path).read_text() == FILES["m-Q6_K.gguf"]
    assert str(hub.locate(source(), tmp_path) / SHARDS[1]) == last
    (hub.describe(source(), tmp_path) / SHARDS[1]).unlink()
    for quant in (None, "q4_k_xl"):
        with pytest.raises(LoadError, match="cannot download"):
            hub.locate(source(quant), tmp_path)
    assert asked == []


def test_a_download_reports_its_progress(asked, tmp_path):
    with reporting((heard := []).append):
        hub.locate(source("q6_k"), tmp_path)
    size = len(FILES["m-Q6_K.gguf"])
    assert [heard[0], heard[-1]] == [
        Progress("downloading", "m-Q6_K.gguf", completed, size) for completed in (0, size)
    ]


def test_only_what_we_downloaded_is_listed_and_freed(repo, asked, tmp_path):
    hf_hub_download(REPO, "m-Q6_K.gguf")
    theirs = cached_bytes(tmp_path)
    hub.locate(source("q6_k"), tmp_path)
    hub.locate(source("q4_k_m"), tmp_path)
    (repo / "m-Q4_K_M.gguf").write_text("a newer revision")
    hub.locate(source("q4_k_m"), tmp_path, refresh=True)
    ours = cached_bytes(tmp_path) - theirs
    assert storage.stored_sources(tmp_path) == [source("q4_k_m")]
    assert sum(file.size_bytes for file in storage.stored_files(source("q4_k_m"), tmp_path)) == ours
    assert storage.free(source("q6_k"), tmp_path) == storage.free(Source(str(repo)), tmp_path) == 0
    by_path = Source(str(hub.locate(source("q4_k_m"), tmp_path)))
    assert storage.free(source("q4_k_m"), tmp_path, [by_path]) == len(FILES["m-Q4_K_M.gguf"])
    assert storage.free(source("q4_k_m"), tmp_path) == len("a newer revision")
    assert (cached_bytes(tmp_path), storage.stored_sources(tmp_path)) == (theirs, [])
    hf_hub_download(REPO, "m-Q4_K_M.gguf")
    assert storage.stored_files(source("q4_k_m"), tmp_path) == []


def test_a_checkpoint_goes_with_the_last_of_its_conversions(asked, tmp_path):
    (tmp_path / "models").mkdir()
    for quant in ("q5_0", "q5_1"):
        hub.locate(source(quant), tmp_path)
        stem = storage.conversion_stem(source(quant), quant, tmp_path)
        stem.with_name(f"{stem.name}-0.gguf").write_text("seven b")
    downloaded = cached_bytes(tmp_path)
    assert storage.free(source("q5_0"), tmp_path, keep=[source("q5_0")]) == 0
    assert storage.free(source("q5_0"), tmp_path) == 7
    assert storage.free(source("q5_1"), tmp_path) == 7 + downloaded
    assert cached_bytes(tmp_path) == 0


def test_a_file_that_we_failed_to_fetch_is_not_ours_when_another_program_does(
    asked, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr("huggingface_hub.hf_hub_download", Mock(side_effect=ConnectionError))
        with pytest.raises(LoadError, match="cannot download"):
            hub.locate(source("q6_k"), tmp_path)
    hf_hub_download(REPO, "m-Q6_K.gguf")
    assert storage.free(source("q6_k"), tmp_path) == 0 < cached_bytes(tmp_path)


def test_a_folders_own_model_comes_before_one_in_a_subfolder(tmp_path):
    (tmp_path / "older").mkdir()
    for name in ("chat-Q8_0.gguf", "older/other-Q4_K_M.gguf"):
        (tmp_path / name).touch()
    assert hub.locate(Source(str(tmp_path)), tmp_path).name == "chat-Q8_0.gguf"
    assert hub.locate(Source(str(tmp_path), "q4_k_m"), tmp_path).name == "other-Q4_K_M.gguf"


def test_a_draft_that_an_earlier_release_took_for_the_model_is_not_served(asked, tmp_path):
    (tmp_path / "eagle3-Q4_K_M.gguf").touch()
    mistake = records.Download(str(tmp_path), ["eagle3-Q4_K_M.gguf"])
    records.write_record(records.record_path(source("q4_k_m"), tmp_path), mistake)
    assert hub.locate(source("q4_k_m"), tmp_path).name == "m-Q4_K_M.gguf"
