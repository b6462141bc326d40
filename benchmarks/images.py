"""Times images beside llama-server, with the same two files.

python -m benchmarks.images model.gguf mmproj.gguf --llama-server path/to/llama-server
"""

import argparse
import base64
import io
import shlex
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

from openai import OpenAI
from PIL import Image, ImageDraw, ImageFont

from benchmarks.peers import OURS, Peer, for_gguf, ours_with
from benchmarks.servers import running

QUESTIONS = (
    "What does it say?",
    "What colour is the background?",
    "What colour are the letters?",
    "Is there a person in it?",
    "Describe it in a few words.",
)
_REPLY_TOKENS = 16
# A model that goes on past its end token writes nothing to stream, so this keeps it from ending.
_MANY_NUMBERS = {"type": "array", "items": {"type": "integer"}, "minItems": 500}


class Visitor:
    def __init__(self, client: OpenAI, size: tuple[int, int]) -> None:
        self._client, self._size, self._signs = client, size, 0

    def first_token(self) -> float:
        return self._ask(self._new_image(), QUESTIONS[0], 1)

    def five_questions(self) -> float:
        image, began = self._new_image(), time.perf_counter()
        with ThreadPoolExecutor(len(QUESTIONS)) as pool:
            list(pool.map(lambda question: self._ask(image, question, _REPLY_TOKENS), QUESTIONS))
        return time.perf_counter() - began

    def longest_gap(self) -> float:
        """In a reply that is being written while another client's image is read."""
        reader, times = threading.Thread(target=self.first_token), list[float]()
        shape = {"type": "json_schema", "json_schema": {"name": "list", "schema": _MANY_NUMBERS}}
        with self._create("Count to 500.", 2000, stream=True, response_format=shape) as stream:
            for _ in stream:
                times.append(time.perf_counter())
                if len(times) == 3:
                    reader.start()
                elif len(times) > 3 and not reader.is_alive():
                    break
        reader.join()
        return max(later - earlier for earlier, later in pairwise(times))

    def warm_up(self) -> None:
        self._create("Hello.", 4)

    def _new_image(self) -> dict[str, Any]:
        self._signs += 1
        (width, height), picture = self._size, Image.new("RGB", self._size, "navy")
        font = ImageFont.load_default(min(height // 2, width // 6))
        ImageDraw.Draw(picture).text(
            (width / 2, height / 2), f"GATE {self._signs}", None, font, "mm"
        )
        picture.save(file := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}

    def _ask(self, image: dict[str, Any], question: str, tokens: int) -> float:
        began = time.perf_counter()
        self._create([image, {"type": "text", "text": question}], tokens)
        return time.perf_counter() - began

    def _create(self, content: Any, tokens: int, **options: Any) -> Any:
        return self._client.chat.completions.create(
            model="model",
            messages=[{"role": "user", "content": content}],
            max_tokens=tokens,
            temperature=0,
            # llama-server refuses this beside a schema.
            extra_body={"ignore_eos": "response_format" not in options},
            **options,
        )


def peers(options: argparse.Namespace, folder: Path) -> dict[str, Peer]:
    found = {OURS: ours_with(folder, model={"source": options.model, "mmproj": options.mmproj})}
    if options.llama_server:
        command = for_gguf(options.llama_server, False, folder)["llama-server"].command
        found["llama-server"] = Peer(f"{command} --mmproj {shlex.quote(options.mmproj)}")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("mmproj")
    parser.add_argument("--llama-server")
    parser.add_argument("--size", type=int, nargs=2, default=(1024, 256), metavar="PIXELS")
    parser.add_argument("--rounds", type=int, default=1, help="the median of these is given")
    options = parser.parse_args()
    print("| Server | First token for a new image | Five questions | Longest gap in a stream |")
    print("|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, peer in peers(options, Path(folder)).items():
            with running(name, peer, options.model) as server:
                client = OpenAI(base_url=server.base_url, api_key=peer.key, max_retries=0)
                visitor = Visitor(client, tuple(options.size))
                visitor.warm_up()
                trials = visitor.first_token, visitor.five_questions, visitor.longest_gap
                medians = (statistics.median(t() for _ in range(options.rounds)) for t in trials)
                print("|", name, *(f"| {seconds:.2f} s" for seconds in medians), "|", flush=True)


if __name__ == "__main__":
    main()
