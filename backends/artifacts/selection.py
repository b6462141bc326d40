"""Which of a repo's or a folder's files a source needs."""

from fnmatch import fnmatch

from backends.artifacts.sources import Source, choose_gguf, is_gguf
from backends.errors import LoadError

# None of the other runtimes' exports that repositories carry.
_DESCRIPTIONS = ["*.json", "[0-9]_*/config.json"]
_DESCRIPTIONS += ["chat_template.jinja", "additional_chat_templates/*.jinja"]
# llama.cpp's converter reads these even where there is a tokenizer.json.
_DESCRIPTIONS += ["vocab.txt", "merges.txt", "*.model", "*.tiktoken"]
_MODULE_WEIGHTS = "[0-9]_*/model.safetensors"


def is_weights(name: str) -> bool:
    return name.lower().endswith((".gguf", ".safetensors", ".bin"))


def choose_files(names: list[str], source: Source) -> list[str]:
    """The parts of one GGUF model, or a checkpoint's descriptions and then its weights."""

    def matching(*patterns: str) -> list[str]:
        return [
            name
            for name in names
            if any(name.count("/") == each.count("/") and fnmatch(name, each) for each in patterns)
        ]

    if source.patterns:
        return _by_patterns(names, source)
    pickles = matching("pytorch_model*.bin")
    weights = matching("model*.safetensors") or (pickles if source.pickles else [])
    has_checkpoint = bool(weights) and "config.json" in names
    if any(map(is_gguf, names)) and (source.quant or not has_checkpoint):
        try:
            return choose_gguf(names, source.quant, source.location)
        except LoadError:
            if not has_checkpoint:
                raise
    if has_checkpoint:
        descriptions = matching(*_DESCRIPTIONS, *["*.py"] * source.code)
        return descriptions + matching(_MODULE_WEIGHTS) + weights
    if pickles:
        raise LoadError(
            f"{source.location} has only pickled weights, which can run code when they are "
            "loaded; if you trust them, set `allow_pickle`"
        )
    raise LoadError(
        f"{source.location} has neither a .gguf file nor config.json with model.safetensors"
    )


def _by_patterns(names: list[str], source: Source) -> list[str]:
    """In the order of the patterns, in any letter case. The first must match."""
    found = [
        [name for name in names if fnmatch(name.rpartition("/")[2].lower(), pattern.lower())]
        for pattern in source.patterns
    ]
    if not found[0]:
        raise LoadError(f"{source.location} has no file {source.patterns[0]}")
    return [name for matches in found for name in matches]
