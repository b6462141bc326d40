"""Makes a small model fit for an agent's traffic. It is then good for timing only."""

from pathlib import Path

import gguf
from gguf.scripts.gguf_new_metadata import MetadataDetails, copy_with_new_metadata

CONTEXT = 32768


def for_agents(source: Path, template: Path | None, folder: Path) -> Path:
    """A copy with a long enough context, and with the template in place of its own."""
    reader, copy = gguf.GGUFReader(source), folder / source.name
    architecture = reader.fields[gguf.Keys.General.ARCHITECTURE].contents()
    context = gguf.Keys.LLM.CONTEXT_LENGTH.format(arch=architecture)
    changes = {context: MetadataDetails(gguf.GGUFValueType.UINT32, CONTEXT)}
    if template:
        text = template.read_text(encoding="utf-8-sig")
        changes[gguf.Keys.Tokenizer.CHAT_TEMPLATE] = MetadataDetails(
            gguf.GGUFValueType.STRING, text
        )
    copy_with_new_metadata(reader, gguf.GGUFWriter(copy, architecture), changes, [])
    return copy
