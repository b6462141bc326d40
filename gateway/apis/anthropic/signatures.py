"""A thinking block's signature, which carries a thought that the caller asked not to see.

It proves nothing and hides nothing: a caller may write any thought into its own history.
"""

from base64 import b64decode, b64encode

_MARK = b"hearthgate:"


def sign(hidden_thought: str) -> str:
    return b64encode(_MARK + hidden_thought.encode()).decode()


def thought_in(signature: str) -> str:
    """Another server's signature has none that a model here could read."""
    try:
        data = b64decode(signature)
        return data.removeprefix(_MARK).decode() if data.startswith(_MARK) else ""
    except ValueError:
        return ""
