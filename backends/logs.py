"""One log format for the gateway and its workers."""

import logging


def configure_logging(level: str) -> None:
    """Libraries stay at warnings: they log every download and every tensor."""
    logging.basicConfig(format="%(asctime)s %(levelname)-7s %(message)s", datefmt="%H:%M:%S")
    for package in ("backends", "gateway"):
        logging.getLogger(package).setLevel(level.upper())


def one_line(text: object) -> str:
    return " ".join(str(text).split())
