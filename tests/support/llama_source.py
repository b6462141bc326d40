"""llama.cpp's real chat templates and vocabularies, from the source of the pinned package."""

from backends.llamacpp.convert.official.package import source_tree


def models_folder():
    """It holds `templates/*.jinja` and `ggml-vocab-*.gguf`."""
    return source_tree() / "models"


def templates():
    """The source of each chat template, by its file's name without the ending."""
    files = sorted(models_folder().glob("templates/*.jinja"))
    return {file.stem: file.read_text(encoding="utf-8") for file in files}


def vocabulary_file(name):
    return models_folder() / f"ggml-vocab-{name}.gguf"
