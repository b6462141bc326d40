"""Keeps the entries that the store would not take before a shutdown, for the next start."""

import json
import logging
from collections.abc import Sequence

from gateway.accounts import ledger
from gateway.accounts.ledger import Entry
from gateway.store.database import Store

log = logging.getLogger(__name__)


def save(store: Store, entries: Sequence[Entry]) -> None:
    if not entries:
        return
    text = json.dumps([entry._asdict() for entry in entries])
    path = store.path.with_name(f"unrecorded-{entries[0].id}.json")
    try:
        path.with_suffix(".part").write_text(text)
        path.with_suffix(".part").rename(path)
        log.warning("%d requests are kept in %s, for the next start to record", len(entries), path)
    except OSError as error:
        log.error("these requests are not in the ledger (%s): %s", error.strerror, text)


def recover(store: Store) -> None:
    for path in store.path.parent.glob("unrecorded-*.json"):
        try:
            entries = [Entry(**fields) for fields in json.loads(path.read_bytes())]
        except (OSError, ValueError, TypeError) as error:
            log.error("the requests in %s are not in the ledger: %s", path, error)
            continue
        with store.writing() as connection:
            ledger.write(connection, ledger.unwritten(connection, entries))
        path.unlink(missing_ok=True)
