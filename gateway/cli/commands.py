"""The subcommands. Each imports what it needs, so that --help is quick."""

import gc
import sys
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from backends.errors import BackendError, ConfigError
from backends.system.logs import configure_logging, one_line
from gateway.cli import batch, cache, keys, launch, managing, run, usage
from gateway.cli.common import Assignments, Config, Context, open_store, read_settings

if TYPE_CHECKING:
    from gateway.settings import Settings

app = typer.Typer(
    help="An OpenAI-compatible gateway for models that you run yourself.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_SOURCE = "A hub repo, repo:QUANT, a folder, a .gguf file, or an id from the settings."


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"hearthgate {version('hearthgate')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    configure_logging("info")


@app.command()
def serve(
    models: Annotated[list[str] | None, typer.Argument(metavar="[MODEL ...]", help=_SOURCE)] = None,
    config: Config = None,
    host: Annotated[str | None, typer.Option(help="Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, typer.Option(help="Default: 8000. 0 picks a free one.")] = None,
    backend: Annotated[
        str | None, typer.Option(help="auto, llama, torch or a plug-in's name.")
    ] = None,
    api_key: Annotated[str | None, typer.Option(help="The bearer token to require.")] = None,
    no_auth: Annotated[
        bool | None, typer.Option("--no-auth", help="Let anyone in, on any address.")
    ] = None,
    context: Context = None,
    assignments: Assignments = None,
) -> None:
    """Serve models: those named, else the settings' own, else a chat and an embedding model."""
    # Imports make no garbage, and collections would add a tenth to their time. The server resumes.
    gc.disable()
    flags = {"host": host, "port": port, "backend": backend, "api_key": api_key, "no_auth": no_auth}
    read = partial(read_settings, config, models, context, assignments, **flags)
    settings = read()

    from backends.pytorch import ranks

    sharded = [model for model in settings.models.values() if model.tensor_parallel > 1]
    if sharded and ranks.launched_rank() is not None:
        if len(sharded) > 1 or sharded[0].replicas > 1:
            raise ConfigError("under torchrun, only one model of one replica can be sharded")
        if ranks.launched_rank():
            gc.enable()
            ranks.keep_following(sharded[0], settings.server.home)

    _start_first_worker(settings)

    from gateway import server
    from gateway.settings.loading import settings_file

    server.serve(settings, read, settings_file(config))


def _start_first_worker(settings: "Settings") -> None:
    from backends.process.spare import start_spare

    local = [each for each in settings.models.values() if each.preload and not each.is_upstream]
    if local and local[0].replicas == 1 and not settings.cluster.address:
        start_spare(local[0].backend)


@app.command()
def pull(
    models: Annotated[list[str] | None, typer.Argument(metavar="[MODEL ...]", help=_SOURCE)] = None,
    config: Config = None,
) -> None:
    """Download and convert models ahead of time, or update them, and print their paths."""
    from backends.registry import loader_named

    settings = read_settings(config, models)
    for model in settings.models.values():
        for spec in () if model.is_upstream else filter(None, (model, model.draft)):
            print(loader_named(spec.backend).fetch(spec, settings.server.home, refresh=True))


@app.command()
def convert(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A safetensors repo or folder.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Default: NAME-QUANT.gguf."),
    ] = None,
    quantize: Annotated[
        str | None, typer.Option(help="q8_0 (default), q4_k_m, f16 (default for BERT) and others.")
    ] = None,
    config: Config = None,
) -> None:
    """Convert a safetensors model to a GGUF file, and print its path."""
    from backends.llamacpp.convert.export import export

    settings = read_settings(config, [model])
    [spec] = settings.models.values()
    print(export(spec, settings.server.home, quantize, output))


@app.command()
def backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A new file.")], config: Config = None
) -> None:
    """Copy the store of keys and usage. The server may be running."""
    with open_store(read_settings(config)) as store:
        store.copy_to(file)


@app.command()
def copy_store(config: Config = None) -> None:
    """Copy the SQLite store in `home` into the empty PostgreSQL `database`."""
    from gateway.store.database import FILE_NAME, Store

    settings = read_settings(config)
    if settings.server.database is None:
        raise ConfigError("set `database`, or HEARTHGATE_DATABASE, to where the store should go")
    if not (path := settings.server.home / FILE_NAME).exists():
        raise ConfigError(f"there is no {path} to copy")
    with closing(Store(settings.server.home)) as source, open_store(settings) as target:
        from gateway.store.postgres import PostgresStore

        assert isinstance(target, PostgresStore)
        for table, rows in target.take_over(source).items():
            print(f"{table}: {rows:,}")


@app.command()
def doctor(config: Config = None) -> None:
    """Report the hardware and the backends, and how to get what is missing."""
    from gateway.cli.doctor import examine

    findings = list(examine(config))
    for level, subject, detail in findings:
        print(f"{level:<5} {subject:<11} {detail}")
    raise typer.Exit(int(any(finding.level == "FAIL" for finding in findings)))


app.command()(run.run)
app.command("list")(managing.list_models)
for command in (managing.ps, managing.show, managing.rm, managing.reload):
    app.command()(command)
app.add_typer(keys.app, name="keys")
app.add_typer(cache.app, name="cache")
app.command()(usage.usage)
app.command()(batch.batch)
app.command()(launch.launch)


def main() -> None:
    try:
        app()
    except (BackendError, ConfigError, OSError) as error:
        sys.exit(f"error: {one_line(error)}")
    except UnicodeEncodeError as error:
        sys.exit(f"error: {error.object[:100]!a} is not valid {error.encoding} text")
