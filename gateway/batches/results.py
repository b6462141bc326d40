"""Turns a batch's rows into its two files, and ends it."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack

from gateway.batches import lines, records
from gateway.batches.records import Lease
from gateway.errors import GatewayError
from gateway.store import files
from gateway.store.database import Store
from schemas.common import TokenUsage
from schemas.openai.batches import Batch, BatchStatus


def conclude(
    store: Store, lease: Lease, batch: Batch, seconds: int, no_room: GatewayError | None
) -> None:
    """The files appear in the transaction that ends the batch. No quota refuses them.

    `no_room` is the error for the lines that were not run, if a full quota is why.
    """
    with store.reading() as connection:
        counts = lines.counts(connection, batch.id)
    unfinished = counts.total - counts.completed - counts.failed
    status: BatchStatus = "expired" if unfinished and not no_room else "completed"
    status = "cancelled" if batch.cancelling_at else status
    not_run = no_room or GatewayError(
        f"The batch was {status} before this line finished.", code=f"batch_{status}"
    )
    sums = Counter[str]()
    wanted = {
        "output": (counts.completed, _outputs(store, batch, sums)),
        "error": (counts.failed + unfinished, _errors(store, batch, not_run)),
    }
    counts.failed += unfinished
    expiry, made = batch.output_expires_after, {}
    with ExitStack() as stack:
        for kind, (count, data) in wanted.items():
            if count:
                name = f"{batch.id}_{kind}.jsonl"
                made[kind] = files.write_hidden(store, lease.key_id, name, "batch_output", data)
                stack.enter_context(files.discarded_on_failure(store, made[kind].id))
        with store.writing() as connection:
            current = records.renew(connection, lease)
            for file in made.values():
                files.publish(connection, file, expiry.seconds if expiry else seconds)
            ids = {f"{kind}_file_id": file.id for kind, file in made.items()}
            records.move(
                connection, current, status, **ids, request_counts=counts, usage=_total(sums)
            )


def _outputs(store: Store, batch: Batch, sums: Counter[str]) -> Iterator[bytes]:
    for line in lines.in_order(store, batch.id):
        if line.state == "ok":
            usage = TokenUsage.of(json.loads(line.data)["response"]["body"].get("usage") or {})
            sums.update(
                input=usage.input_tokens,
                output=usage.output_tokens,
                cached=usage.input_tokens_details.cached_tokens,
                reasoning=usage.output_tokens_details.reasoning_tokens,
            )
            yield line.data + b"\n"


def _errors(store: Store, batch: Batch, not_run: GatewayError) -> Iterator[bytes]:
    for line in lines.in_order(store, batch.id):
        if line.state != "ok":
            yield (line if line.state == "failed" else line.refused(not_run)).data + b"\n"


def _total(sums: Counter[str]) -> TokenUsage:
    usage = TokenUsage(input_tokens=sums["input"], output_tokens=sums["output"])
    usage.total_tokens = usage.input_tokens + usage.output_tokens
    usage.input_tokens_details.cached_tokens = sums["cached"]
    usage.output_tokens_details.reasoning_tokens = sums["reasoning"]
    return usage
