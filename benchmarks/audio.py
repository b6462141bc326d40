"""What the server adds to faster-whisper's time, and how soon a long text starts to be heard.

python -m benchmarks.audio
"""

import argparse
import io
import statistics
import time
import zipfile
from collections.abc import Callable
from functools import partial
from typing import Any

from openai import OpenAI

from backends.spec import default_home
from backends.system.hardware import usable_cores
from backends.whisper import loader
from benchmarks.servers import configured

SHORT = "Please open the window, and turn off the kitchen light."
LONG = (
    "The ferry left the harbour a little after six in the morning, while the fog still lay on the "
    "water and the first of the fishing boats were coming home with their catch. Most of the "
    "passengers stayed inside, drinking coffee and reading yesterday's papers. A boy stood alone "
    "at the rail. He had never seen the island, although his grandmother was born there, and he "
    "wanted to be the first to find it. An hour went by. Then the wind turned to the west, the sun "
    "came through, and a line of green hills appeared where there had been nothing at all. He ran "
    "down the stairs to tell his mother, who had fallen asleep with her coat over her knees."
)


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_process(model: Any, data: bytes) -> None:
    list(model.transcribe(io.BytesIO(data), "en", vad_filter=True)[0])


def through_http(client: OpenAI, data: bytes) -> None:
    client.audio.transcriptions.create(model="ear", file=data, language="en")


def first_sound(client: OpenAI) -> float:
    """Until half a second of a 4,000-character text has come, as MP3."""
    start, speech = time.perf_counter(), client.audio.speech.with_streaming_response
    with speech.create(model="mouth", voice="alloy", input=" ".join([LONG] * 6)) as reply:
        next(reply.iter_bytes(4000))
        seconds = time.perf_counter() - start
    # The sentence that was under way must end before anything else is timed.
    client.audio.speech.create(model="mouth", voice="alloy", input=" ")
    return seconds


def open_whisper(source: str) -> Any:
    """faster-whisper as its users call it, on the weights that the server has."""
    from faster_whisper import WhisperModel

    with zipfile.ZipFile(loader.fetch(loader.Settings(source=source), default_home())) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    return WhisperModel(source, "cpu", 0, "int8", usable_cores(), files=files)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--whisper", default="openai/whisper-base")
    parser.add_argument("--voice", default="rhasspy/piper-voices:en_US-ljspeech-medium")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    model, rounds = open_whisper(options.whisper), range(options.rounds)
    with configured(ear={"source": options.whisper}, mouth={"source": options.voice}) as client:
        print(f"First sound: {statistics.median(first_sound(client) for _ in rounds):.2f} s\n")
        print("| Recording | faster-whisper in process | Through HTTP | Ratio |\n|---|---|---|---|")
        for text in (SHORT, LONG):
            data = client.audio.speech.create(model="mouth", voice="alloy", input=text).content
            works = partial(in_process, model, data), partial(through_http, client, data)
            if text is SHORT:
                list(map(seconds_of, works))
            times = [list(map(seconds_of, works)) for _ in rounds]
            own, ours = map(statistics.median, zip(*times, strict=True))
            # The file has 8,000 bytes a second.
            print(f"| {len(data) / 8000:.0f} s | {own:.2f} s | {ours:.2f} s | {ours / own:.2f} |")


if __name__ == "__main__":
    main()
