"""A file in `home` that says that the store has had keys.

Keys are never deleted, so a store without any in such a home has been lost. A server that started
on it would let anyone in.
"""

import logging
from pathlib import Path

from backends.system.files import atomic
from gateway.errors import StoreError

log = logging.getLogger(__name__)

_NAME = "had-keys"
_TEXT = "While this file is here, Hearthgate refuses to start on a store that has no keys.\n"


def is_set(home: Path) -> bool:
    return (home / _NAME).exists()


def put(home: Path) -> None:
    if is_set(home):
        return
    try:
        with atomic(home / _NAME) as partial:
            partial.write_text(_TEXT)
    except OSError as error:
        log.warning("cannot write %s: %s", home / _NAME, error.strerror)


def lost(home: Path, store: object) -> StoreError:
    return StoreError(
        store,
        "it is missing or has no keys, but this home has had keys; restore it from a backup, check "
        f"the `database` setting, or delete {home / _NAME} to start again with no keys",
    )
