"""`hearthgate batch`"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from backends.errors import ConfigError
from gateway.cli.common import Assignments, Config, Context, read_settings


def batch(
    file: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="In OpenAI's batch format.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.jsonl")],
    model: Annotated[
        list[str] | None, typer.Option(help="Offer this model, and not the settings' own.")
    ] = None,
    config: Config = None,
    context: Context = None,
    assignments: Assignments = None,
) -> None:
    """Run a file of requests with no server. If it is stopped, the same command goes on."""
    from gateway.cli.offline_batch import run_file
    from gateway.cli.unserved import with_additions
    from gateway.errors import GatewayError

    errors = output.with_suffix(".errors.jsonl") if output.name else output
    if not file.is_file():
        raise ConfigError(f"{file} is not a file")
    if output.is_dir() or file.resolve() in (output.resolve(), errors.resolve()):
        raise ConfigError(f"--output: {output} is a folder or would replace the input")
    settings = read_settings(config, model, context, assignments)
    settings = settings if model else with_additions(settings)
    try:
        done, seconds, resumed = run_file(settings, file, output, errors)
    except GatewayError as error:
        raise ConfigError(str(error)) from error
    assert done.usage is not None
    counts, read, written = done.request_counts, done.usage.input_tokens, done.usage.output_tokens
    # The tokens of an earlier run are not known apart, so its share goes by its lines.
    share = 1 - resumed / max(1, counts.completed)
    print(
        f"{counts.completed:,} of {counts.total:,} lines done in {seconds:,.1f} s: {read:,} tokens "
        f"read and {written:,} written, {(read + written) * share / seconds:,.0f} tokens/s"
    )
    if counts.failed:
        sys.exit(f"{counts.failed:,} failed: see {errors}")
