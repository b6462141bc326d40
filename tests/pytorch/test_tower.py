"""With images, the torch backend's logprobs are those of transformers' processor and model."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from backends.artifacts.hub import locate
from backends.artifacts.sources import Source
from backends.engine.runtime import Tile
from backends.images import decode
from backends.pytorch import fitting, loader, seeing, tower
from backends.pytorch.picture_processor import MOST_TOKENS, load_processor
from backends.spec import ModelSpec
from tests.support import pictures, seeing_models
from tests.support.driving import run
from tests.support.sight import asking, image_of

pytestmark = pytest.mark.heavy


def noise(seed, width, height, detail="high"):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return image_of(Image.fromarray(pixels), detail)


def engine_of(folder, **settings):
    settings = {"context": 1024, "dtype": "float32", "threads": 1, "lookup": False} | settings
    return loader.load(ModelSpec(source=str(folder), backend="torch", **settings), folder)


def assert_agree(engine, model, processor, placeholder, prompts, **options):
    """The prompts run side by side, and each is compared with one whole pass of `model`."""
    encode = processor.tokenizer.encode
    requests = [
        asking(
            engine,
            *(encode(p, add_special_tokens=False) if isinstance(p, str) else p for p in parts),
            max_tokens=4,
            logprobs=5,
        )
        for parts in prompts
    ]
    outcomes = run(engine, *requests)
    for parts, request, outcome in zip(prompts, requests, outcomes, strict=True):
        assert outcome.error is None
        text = "".join(part if isinstance(part, str) else placeholder for part in parts)
        images = [decode(image.data) for image in request.images]
        process = partial(processor, images=images, **options) if images else processor.tokenizer
        inputs = process(text=[text], return_tensors="pt")
        own = [token if token >= 0 else model.config.image_token_id for token in request.prompts[0]]
        assert own == inputs["input_ids"][0].tolist()
        scores = outcome.scores[0]
        expected = _logprobs(model, inputs, [each.token for each in scores[:-1]])
        for row, score in zip(expected, scores, strict=True):
            wanted = row[[each.token for each in score.top]].tolist()
            assert [each.logprob for each in score.top] == pytest.approx(wanted, abs=2e-3)
    return outcomes


def _logprobs(model, inputs, reply):
    ones = torch.ones((1, len(reply)), dtype=torch.long)
    more = {"input_ids": torch.tensor([reply]), "attention_mask": ones}
    more |= {name: 0 * ones for name in inputs if name.endswith("token_type_ids")}
    longer = {name: torch.cat([inputs[name], each], 1) for name, each in more.items()}
    with torch.no_grad():
        return model(**dict(inputs) | longer).logits[0, -len(reply) - 1 :].log_softmax(-1)


@pytest.mark.parametrize("name", seeing.FAMILIES)
def test_each_family_places_images_as_transformers_does(name, tmp_path):
    model, placeholder = seeing_models.save(tmp_path, name), seeing_models.FAMILIES[name][0]
    # Small passes cut through the tiles that can be cut.
    engine = engine_of(tmp_path, batch_tokens=140 if name == "gemma4" else 17)
    processor = load_processor(tmp_path, model.config)
    wide, tall, other = noise(0, 200, 130), noise(1, 70, 190), noise(2, 200, 130)
    prompts = [
        ["The fox", wide, "jumps", tall, "over the lazy dog"],
        ["The fox", other, "jumps"],
        [tall, "Hello"],
        ["Hello, world! Hello again; the world is wide"],
    ]
    assert_agree(engine, model, processor, placeholder, prompts)
    longer = [*prompts[0][:-1], "over the lazy dog, and then", other, "the"]
    [later] = assert_agree(engine, model, processor, placeholder, [longer])
    assert later.usage.cached_tokens > 0 or name.startswith("qwen3_5")


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4", "mistral3", "idefics3"])
def test_detail_and_odd_shapes(name, tmp_path):
    seeing_models.save(tmp_path, name)
    engine = engine_of(tmp_path, batch_tokens=256)

    def count(size, detail):
        image = image_of(Image.new("RGB", size), detail)
        return sum(token < 0 for token in engine.sight.tokenize("", image))

    assert count((1600, 1200), "low") <= min(256, count((1600, 1200), "high") * 0.6)
    if name == "qwen3_vl":
        assert 0.95 * MOST_TOKENS < count((4032, 3024), "high") <= MOST_TOKENS
    odd = [
        noise(0, *size, detail) for size in ((1, 1), (600, 3), (3, 3)) for detail in ("low", "high")
    ]
    outcomes = run(engine, *(asking(engine, image, [20], max_tokens=1) for image in odd))
    assert [each.error for each in outcomes] == [None] * len(odd)


def test_mistrals_rows_end_as_its_own_processor_ends_them(tmp_path):
    processor = load_processor(tmp_path, seeing_models.save(tmp_path, "mistral3").config)
    [tokens] = processor([Image.new("RGB", (192, 128))], ["[IMG]"])["input_ids"]
    row = ["[IMG]"] * 3
    expected = [*row, "[IMG_BREAK]", *row, "[IMG_END]"]
    assert processor.tokenizer.convert_ids_to_tokens(tokens) == expected


def test_encoding_pauses_within_each_tile(tmp_path):
    model = seeing_models.save(tmp_path, "idefics3")
    own, pauses = tower.VisionTower(model, load_processor(tmp_path, model.config)), []
    picture = Image.new("RGB", (64, 64), "red")
    counts = [len(pauses) for _ in own.encode(picture, "high", lambda: pauses.append(None))]
    assert len(counts) == sum(isinstance(each, Tile) for each in own.lay_out(picture, "high")) == 5
    assert min(np.diff([0, *counts])) > 5


def test_a_model_that_does_not_see_says_why_and_still_writes(tmp_path):
    seeing_models.save(tmp_path, "qwen3_vl")
    assert engine_of(tmp_path).info.sees
    assert fitting.survey(ModelSpec(source=str(tmp_path)), tmp_path).info.sees
    assert "`mmproj`" in engine_of(tmp_path, mmproj=False).info.why_blind
    (tmp_path / "preprocessor_config.json").unlink()
    engine = engine_of(tmp_path)
    assert (engine.info.sees, "image processor" in engine.info.why_blind) == (False, True)
    assert run(engine, asking(engine, [20, 21]))[0].usage.completion_tokens == 8


def test_smolvlm_agrees_with_transformers(home):
    folder = locate(Source(pictures.SEEING_MODEL), home)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    image = image_of(decode(pictures.sign("STOP")), "low")
    prompt = ["<|im_start|>User:", image, "What is written?<end_of_utterance>\nAssistant:"]
    assert_agree(engine_of(folder), model, processor, "<image>", [prompt], do_image_splitting=False)
