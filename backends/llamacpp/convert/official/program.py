"""The program that runs llama.cpp's converter: a Job on its input, and Reports on its output.

It is a process of its own because the converter brings torch, and its own version of `gguf`.
"""

import logging
import os
import re
import sys
import threading
from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec

from backends.llamacpp.convert.official.job import Job, Report
from backends.llamacpp.keys import TOKENIZER_KEY

# An embedder is saved without the wrapper that gives a causal model's tensors their prefix.
_BARE_DECODER = re.compile(r"(layers|embed_tokens|norm)\.")


def main() -> None:
    job = msgspec.json.decode(sys.stdin.buffer.readline(), type=Job)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    # Whatever the converter prints goes to the log.
    sys.stdout = sys.stderr
    try:
        _convert(job)
    except ModuleNotFoundError as error:
        _send(Report(missing_package=error.name))
    except Exception as error:
        logging.exception("the conversion failed")
        _send(Report(error=f"{type(error).__name__}: {error}"))


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def _send(report: Report) -> None:
    os.write(1, b"\n" + msgspec.json.encode(report) + b"\n")


def _convert(job: Job) -> None:
    # The converter looks for its vocabularies in the first of these.
    sys.path[:0] = [job.tree, str(Path(job.tree, "gguf-py"))]
    # Our own layers may not import these, and the last two exist only from here on.
    torch, gguf, conversion = map(import_module, ("torch", "gguf", "conversion"))
    load_tokenizer = _restrict_remote_code(job.trust_remote_code)
    _allow_any_pre_tokenizer(conversion.TextModel)
    folder = Path(job.folder)
    prefix = "ALL" if job.number_format == "f32" else "MOSTLY"
    file_type = gguf.LlamaFileType[f"{prefix}_{job.number_format.upper()}"]
    with torch.inference_mode():
        # The real name would be read as a format string.
        model = _model_class(conversion, job)(
            folder, file_type, Path("x.gguf"), model_name=job.name
        )
        prepare_metadata = model.prepare_metadata

        def with_our_metadata(vocab_only: bool) -> None:
            prepare_metadata(vocab_only)
            model.fname_out = Path(job.output)
            tokenizer = {} if job.is_projector else _original(load_tokenizer, folder)
            _add_metadata(gguf, model.gguf_writer, job.metadata | tokenizer)
            # The writer has no callback, only a bar that it is about to import.
            vars(import_module("tqdm"))["tqdm"] = _Bar

        model.prepare_metadata = with_our_metadata
        model.write()


def _model_class(conversion: Any, job: Job) -> Any:
    if not job.embedder_architecture:
        config = conversion.ModelBase.load_hparams(Path(job.folder), False)
        part = conversion.ModelType.MMPROJ if job.is_projector else conversion.ModelType.TEXT
        name = conversion.get_model_architecture(config, part)
        return conversion.get_model_class(name, mmproj=job.is_projector)
    kind = conversion.get_model_class(job.embedder_architecture)
    own_filter, is_decoder = kind.filter_tensors, "ForCausalLM" in job.embedder_architecture

    def filter_tensors(item: tuple[str, Any]) -> Any:
        name, tensor = item
        # libllama has no place for a causal reranker's score, nor for an encoder's word head.
        if name.startswith("score." if is_decoder else "lm_head."):
            return None
        is_bare = is_decoder and _BARE_DECODER.match(name)
        return own_filter((f"model.{name}" if is_bare else name, tensor))

    kind.filter_tensors = staticmethod(filter_tensors)
    return kind


def _restrict_remote_code(is_trusted: bool) -> Any:
    """For many architectures, the converter asks transformers to run the repo's own tokenizer."""
    auto = import_module("transformers").AutoTokenizer
    original = auto.from_pretrained

    def load(*arguments: Any, **options: Any) -> Any:
        try:
            return original(*arguments, **options | {"trust_remote_code": is_trusted})
        except ValueError as error:
            if "trust_remote_code" not in str(error):
                raise
            message = "it needs code from its own repo; if you trust that, set `trust_remote_code`"
            raise PermissionError(message) from error

    auto.from_pretrained = staticmethod(load)
    return load


def _allow_any_pre_tokenizer(text_model: Any) -> None:
    """Hearthgate tokenises with the original, so only llama.cpp's own programs need its name."""
    recognise = text_model.get_vocab_base_pre

    def name_of(model: Any, tokenizer: Any) -> Any:
        try:
            return recognise(model, tokenizer)
        except NotImplementedError:
            if not hasattr(tokenizer, "backend_tokenizer"):
                raise
            return "default"

    text_model.get_vocab_base_pre = name_of


def _original(load_tokenizer: Any, folder: Path) -> dict[str, str]:
    """The tokenizer as transformers runs it. Without one, libllama's own is used."""
    try:
        return {TOKENIZER_KEY: load_tokenizer(folder).backend_tokenizer.to_str()}
    except (AttributeError, ImportError, OSError, ValueError):
        return {}


def _add_metadata(gguf: Any, writer: Any, metadata: dict[str, Any]) -> None:
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.STRING if isinstance(value, str) else gguf.GGUFValueType.UINT32
        writer.add_key_value(key.format(arch=writer.arch), value, kind)


class _Bar:
    def __init__(self, total: int, **_: Any) -> None:
        self._written, self._total = 0, total

    def update(self, count: int) -> None:
        self._written += count
        _send(Report(self._written, self._total))


if __name__ == "__main__":
    main()
