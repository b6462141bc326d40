import pytest

from backends.artifacts.sources import Source, choose_gguf
from backends.errors import LoadError
from tests.support.hub import REPO, hub
from tests.support.server import run, serving
from tests.support.tiny_gguf import write_gguf
from tests.support.wire import chat

NAMES = [
    "README.md",
    "mmproj-F16.gguf",
    "m-BF16.gguf",
    "m.f16.gguf",
    "m-Q6_K_L.gguf",
    "m-Q6_K.gguf",
    "m-UD-Q4_K_M.gguf",
    "m-Q4_K_M.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
]


@pytest.mark.parametrize(
    ("quant", "expected"),
    [
        (None, ["m-Q4_K_M.gguf"]),
        ("f16", ["m.f16.gguf"]),
        ("q6_k", ["m-Q6_K.gguf"]),
        ("ud-q4_k_m", ["m-UD-Q4_K_M.gguf"]),
        ("q8_0", NAMES[:-3:-1]),
    ],
)
def test_a_quantisation_picks_its_files(quant, expected):
    assert (
        choose_gguf(NAMES, Source.parse(f"a/b:{quant}" if quant else "a/b").quant, "") == expected
    )


@pytest.mark.parametrize("quant", [None, "mxfp4"])
@pytest.mark.parametrize(
    "companion",
    [
        *(f"{kind}-m-Q8_0.gguf" for kind in ("eagle3", "mtp", "dflash", "dspark", "mmproj", "ple")),
        *("m-Eagle3-Q4_K_M.gguf", "MTP/m-Q8_0.gguf", "m.mmproj-f16.gguf", "m-projector-f16.gguf"),
        *("imatrix.gguf", "mtp-MXFP4.gguf"),
    ],
)
def test_a_draft_or_a_projector_is_not_taken_for_the_model(companion, quant):
    assert choose_gguf([companion, "model-MXFP4.gguf"], quant, "") == ["model-MXFP4.gguf"]


def test_a_model_may_have_a_drafts_word_in_its_name():
    names = ["m-MTP-Q4_K_M.gguf", "m-MTP-Q8_0.gguf", "mtp-m-Q4_K_M.gguf"]
    assert choose_gguf(names, None, "") == names[:1]
    with pytest.raises(LoadError, match="only drafts or projectors"):
        choose_gguf(names[2:], None, "")


def test_a_missing_quantisation_lists_the_files():
    with pytest.raises(LoadError, match=r"no Q4_K file.*m-Q6_K\.gguf"):
        choose_gguf(NAMES, "q4_k", "repo")


@pytest.mark.parametrize(
    ("text", "name"),
    [("a/b-GGUF:Q4_K_M", "b-GGUF"), ("/x/m-00001-of-00003.gguf", "m"), ("/x/folder/", "folder")],
)
def test_short_names_have_no_slash(text, name):
    assert Source.parse(text).name == name


@pytest.mark.heavy
def test_a_hub_repo_is_fetched_once_and_updated_by_pull(tmp_path):
    repo, home = tmp_path / "repo", tmp_path / "home"
    (repo / "Q8_0").mkdir(parents=True)
    write_gguf(repo / "Q8_0" / "tiny-Q8_0.gguf", split_tensors=15)
    (repo / "tiny-Q4_K_M.gguf").write_bytes(b"not this one")
    with hub(repo) as (address, requests):
        variables = {"HF_ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path / "cache")}
        for expect_requests in (True, False):
            requests.clear()
            with serving(home, "", f"{REPO}:Q8_0", **variables) as server:
                assert chat(server, model="tiny-GGUF", max_tokens=1).usage.completion_tokens == 1
            assert bool(requests) == expect_requests
            assert not any("Q4_K_M" in path for path in requests)

        first = run("pull", f"{REPO}:q8_0", home=home, **variables).stdout
        write_gguf(repo / "Q8_0" / "tiny-Q8_0.gguf", split_tensors=15, template="{{ 1 }}")
        second = run("pull", f"{REPO}:q8_0", home=home, **variables).stdout
        assert first != second
        assert second.endswith("tiny-Q8_0-00001-of-00002.gguf\n")
        assert "nor on the hub" in run("pull", "acme/other", home=home, **variables).stderr
    assert "cannot download" in run("pull", REPO, home=home, **variables).stderr


def test_a_second_start_from_safetensors_needs_no_network(chat_folder, home, tmp_path):
    with hub(tmp_path) as (address, requests):
        source = "HuggingFaceTB/SmolLM2-135M-Instruct"
        with serving(tmp_path, "", source, home=home, HF_ENDPOINT=address) as server:
            assert chat(server, model=source, max_tokens=1).choices
    assert requests == []
