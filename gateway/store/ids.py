"""Ids that sort by age, and cannot be guessed."""

import os
import time


def new_id(prefix: str) -> str:
    return f"{prefix}{time.time_ns():016x}{os.urandom(12).hex()}"
