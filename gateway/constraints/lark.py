"""Pieces of llguidance's Lark syntax."""

import json

ANY_TEXT = "/(?s:.*)/"


def literal(text: str) -> str:
    """Lark has no empty string, but a rule may simply have nothing there."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""
