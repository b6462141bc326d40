import pytest

from backends.errors import ConfigError
from gateway.settings.loading import load_settings
from gateway.settings.overrides import override

CONFIG = """
[models."qwen-3.5:9b"]
source = "a/b"
context = 64
chat_template = "{{ messages }}"
defaults = { temperature = 0.5 }
[models.embed]
source = "a/c"
"""
CHAT = "qwen-3.5:9b"


@pytest.fixture
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.toml").write_text(CONFIG)

    def with_flags(*assignments, context=None, only=()):
        return override(load_settings(None, only), context, assignments).models

    return with_flags


def test_the_context_is_exact_for_one_model_and_a_limit_for_several(models):
    assert models(context=20_000, only=[CHAT])[CHAT].context_for(40_000) == 20_000
    chat, embed = models(context=20_000).values()
    assert (chat.context_for(40_000), embed.context_for(512)) == (20_000, 512)


def test_a_setting_goes_to_every_model_or_to_one_and_leaves_the_rest(models):
    flags = "kv-cache=INT8", f"{CHAT}:defaults.top_p=0.9", "embed:aliases=a,b", "tensor_split=[3,1]"
    chat, embed = models(*flags, "lookup=false").values()
    assert (chat.kv_cache, embed.kv_cache, chat.tensor_split) == ("int8", "int8", [3, 1])
    assert (chat.defaults.temperature, chat.defaults.top_p, embed.defaults.top_p) == (
        0.5,
        0.9,
        None,
    )
    assert (chat.aliases, embed.aliases, chat.lookup) == ([], ["a", "b"], False)
    assert (chat.context, chat.chat_template) == (64, "{{ messages }}")


def test_a_template_is_read_from_the_file_that_the_flag_names(models, tmp_path):
    (tmp_path / "own.jinja").write_text("{{ 1 }}")
    assert models("chat_template=own.jinja")[CHAT].chat_template == "{{ 1 }}"


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("kv_cache", "should be KEY=VALUE"),
        ("contxt=9", "unknown key `contxt`; did you mean `context`"),
        ("threads=many", "`threads`: Input should be a valid integer"),
        ("context.size=9", "`context`: Input should be a valid integer"),
        ("other:threads=1", f"no model 'other', only {CHAT}, embed"),
        ("aliases=same", "given to both"),
    ],
)
def test_a_wrong_assignment_is_named(models, assignment, message):
    with pytest.raises(ConfigError, match=message):
        models(assignment)
