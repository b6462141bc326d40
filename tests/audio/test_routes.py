"""Whisper and Piper, through the `openai` SDK."""

import base64
import re
import time
import zipfile

import httpx
import numpy as np
import openai
import pytest
from openai.types.audio import Transcription, TranscriptionVerbose, TranslationVerbose

from backends.whisper import loader as whisper
from tests.support.accounts import ADMIN, ledger, new_key
from tests.support.audio import SENTENCE, WHISPER, pitch, samples_of, silence, words, written
from tests.support.server import events, run, serving, wait_for
from tests.support.wire import error

pytestmark = pytest.mark.heavy
HEAR, SPEAK = "/v1/audio/transcriptions", "/v1/audio/speech"


def hear(holder, data, model="ear", **fields):
    return holder.client.audio.transcriptions.create(model=model, file=("a.wav", data), **fields)


def speak(holder, text, model="mouth", voice="alloy", **fields):
    return holder.client.audio.speech.create(model=model, voice=voice, input=text, **fields).content


def rows(server, holder):
    return ledger(server.folder, key_id=holder.id)


def test_our_own_speech_comes_back_under_openais_names(owner):
    # As Home Assistant asks.
    data = speak(owner, SENTENCE, "gpt-4o-mini-tts", "marin", instructions="None")
    reply = Transcription.model_validate(hear(owner, data, "whisper-1").to_dict())
    assert words(reply.text) == words(SENTENCE)
    assert reply.usage.seconds == pytest.approx(len(samples_of(data)) / 16_000 + 0.5, abs=0.6)


def test_a_browsers_recording_with_a_blank_model_as_open_webui_sends_it(owner, sentence):
    data = written(samples_of(sentence), "webm", "libopus", 48_000, "stereo", live=True)
    reply = owner.http.post(HEAR, data={"model": "", "language": "en-US"}, files={"file": data})
    assert words(reply.json()["text"]) == words(SENTENCE)


def test_times_are_the_recordings_own_across_silences_and_windows(owner, sentence):
    spoken = samples_of(sentence)
    seconds = len(spoken) / 16_000
    # The second crosses the 30th second, and the third comes after a silent window.
    starts = [4, 28.5, 100]
    track = silence(110)
    for start in starts:
        track[int(start * 16_000) :][: len(spoken)] = spoken
    fields = {"response_format": "verbose_json", "timestamp_granularities": ["word", "segment"]}
    reply = TranscriptionVerbose.model_validate(hear(owner, written(track), **fields).to_dict())
    assert (reply.language, reply.duration, reply.usage.seconds) == ("english", 110, 110)
    assert words(reply.text) == words(" ".join(w.word for w in reply.words)) == 3 * words(SENTENCE)
    count = len(words(SENTENCE))
    assert [w.start for w in reply.words[::count]] == pytest.approx(starts, abs=0.7)
    ends = [w.end - seconds for w in reply.words[count - 1 :: count]]
    assert ends == pytest.approx(starts, abs=0.8)
    assert [s.id for s in reply.segments] == list(range(len(reply.segments)))
    assert reply.segments[-1].end == reply.words[-1].end


def test_text_subtitles_and_a_stream(owner, sentence):
    assert words(hear(owner, sentence, response_format="text")) == words(SENTENCE)
    clock = r"00:00:0\d%s\d{3}"
    srt = hear(owner, sentence, response_format="srt")
    assert re.fullmatch(rf"(\d\n{clock % ','} --> {clock % ','}\n\S.+\n\n)+", srt)
    vtt = hear(owner, sentence, response_format="vtt")
    assert re.fullmatch(rf"WEBVTT\n\n({clock % '[.]'} --> {clock % '[.]'}\n\S.+\n\n)+", vtt)
    *deltas, done = hear(owner, sentence, stream=True)
    assert {each.type for each in deltas} == {"transcript.text.delta"}
    assert (done.type, done.text) == ("transcript.text.done", "".join(e.delta for e in deltas))
    assert words(done.text) == words(SENTENCE)


def test_the_language_the_prompt_and_the_task_reach_the_model(owner, sentence):
    def verbose(**fields):
        return hear(owner, sentence, response_format="verbose_json", **fields)

    plain, prompted = (verbose(prompt=each).segments[0] for each in ("", "<|endoftext|> Kitchen"))
    assert "window" in words(prompted.text)
    assert prompted.avg_logprob != plain.avg_logprob
    german = {"model": "ear", "file": sentence, "extra_body": {"language": "de"}}
    reply = owner.client.audio.translations.create(response_format="verbose_json", **german)
    assert TranslationVerbose.model_validate(reply.to_dict()).language == "english"
    assert "window" in words(reply.text)
    untranslated = verbose(language="de")
    assert (untranslated.language, untranslated.text != reply.text) == ("german", True)


def test_silence_and_noise_give_no_text(owner):
    hiss = np.random.default_rng(0).normal(0, 0.02, 80_000)
    for samples in (silence(0.01), silence(35), hiss):
        assert hear(owner, written(samples), prompt="Thank you.").text == ""


def test_an_hour_takes_little_memory_and_lets_a_short_one_by(studio, owner, sentence):
    holder, spoken = new_key(studio), samples_of(sentence)
    minute = written(np.concatenate([spoken, silence(60)])[:960_000], "mp3", "libmp3lame", 8000)
    worker = next(each for each in studio.workers if "ctranslate2" in str(each.memory_maps()))
    hear(owner, sentence)
    before = worker.memory_info().rss
    with hear(holder, minute * 60, stream=True, language="en") as long:
        assert "window" in words(next(e.delta for e in long if e.delta))
        assert words(hear(holder, sentence).text) == words(SENTENCE)
        # Its samples alone would be 230 MB.
        assert worker.memory_info().rss - before < 150e6
    short, long = wait_for(lambda: len(found := rows(studio, holder)) == 2 and found)
    assert (short["outcome"], long["outcome"]) == ("ok", "cancelled")
    assert 0 < long["audio_seconds"] < 1800
    wait_for(lambda: not any((studio.folder / "uploads").glob("hearthgate-upload-*")))


@pytest.mark.parametrize(
    ("fields", "data", "said"),
    [
        ({}, b"Dear diary", "not audio"),
        ({}, b"", "not audio"),
        ({}, None, "`file`"),
        ({}, "large", "max_audio_mb"),
        ({}, "long", "max_audio_seconds"),
        ({"language": "klingon"}, "good", "klingon"),
        ({"response_format": "diarized_json"}, "good", "response_format"),
        ({"timestamp_granularities": "word"}, "good", "verbose_json"),
        ({"stream": "true", "response_format": "srt"}, "good", "json or text"),
        ({"include[]": "logprobs"}, "good", "Not supported"),
        ({"model": "mouth"}, "good", "/v1/audio/speech"),
    ],
)
def test_a_bad_upload_gets_a_400_and_costs_nothing(studio, sentence, fields, data, said):
    holder = new_key(studio)
    if data == "long":
        data = written(silence(60), "mp3", "libmp3lame", 8000) * 68
    data = {"good": sentence, "large": bytes(5 * 2**20 + 5000)}.get(data, data)
    files = {"file": (None, "speech.mp3") if data is None else ("a.wav", data)}
    reply = holder.http.post(HEAR, data={"model": "ear"} | fields, files=files)
    assert said in error(reply, 400)["message"]
    assert holder.usage()["usage"]["total"]["audio_seconds"] == 0


def test_other_routes_and_bad_texts_are_refused_plainly(owner):
    def refusal(path, **body):
        return error(owner.http.post(path, json=body), 400)["message"]

    assert "multipart" in refusal(HEAR, model="ear")
    assert "/v1/audio/transcriptions" in refusal("/v1/completions", model="ear", prompt="a")
    assert "no tokenizer" in refusal("/tokenize", model="mouth", prompt="a")
    assert "Steady" in refusal(SPEAK, model="mouth", input="a", voice="bob")
    assert "20000" in refusal(SPEAK, model="mouth", input="a" * 20_001)
    assert "speed" in refusal(SPEAK, model="mouth", input="a", speed=0.1)


def test_speech_has_its_format_its_speed_and_its_voice(owner):
    [listed] = [each for each in owner.client.models.list() if each.id == "choir"]
    assert (listed.state, listed.capabilities) == ("unloaded", ["speech"])
    pcm = speak(owner, "Hello there.", response_format="pcm")
    body = {"model": "mouth", "voice": {"id": "steady"}, "input": "Hello there."}
    for form, media_type in (("opus", "audio/ogg"), ("aac", "audio/aac"), ("flac", "audio/flac")):
        reply = owner.http.post(SPEAK, json=body | {"response_format": form, "speed": 0.5})
        assert reply.headers["content-type"] == media_type
        assert len(samples_of(reply.content, 24_000)) == pytest.approx(len(pcm), rel=0.1)
    reply = owner.http.post(SPEAK, json=body | {"response_format": "pcm", "stream_format": "sse"})
    *deltas, done = events(reply.text)
    assert b"".join(base64.b64decode(each["audio"]) for each in deltas) == pcm
    assert (done["type"], done["usage"]["total_tokens"]) == ("speech.audio.done", 12)
    assert len(samples_of(speak(owner, " \0"))) > 0
    woman, man = (pitch(samples_of(speak(owner, SENTENCE, "choir", v))) for v in ("nova", "Onyx"))
    # With their noise, the two are at 142 and 229 Hz, with a standard deviation of 7.
    assert man < 185 < woman
    voices = ["en_US-ljspeech-medium", "en_US-john-medium", "onyx"]
    assert owner.client.models.retrieve("choir").voices == voices


def test_a_long_text_starts_at_once_and_stops_when_its_listener_goes(studio):
    holder = new_key(studio)
    with holder.http.stream("POST", SPEAK, json={"model": "mouth", "input": "word " * 4000}) as r:
        next(r.iter_bytes())
    [row] = wait_for(lambda: rows(studio, holder))
    assert (row["outcome"], 0 < row["characters"] < 10_000) == ("cancelled", True)


def test_a_file_whose_worker_dies_breaks_off(studio, owner):
    worker = next(each for each in studio.workers if "Steady" in str(each.cmdline()))
    body = {"model": "mouth", "input": "word " * 4000}
    with owner.http.stream("POST", SPEAK, json=body) as reply:
        worker.kill()
        with pytest.raises(httpx.RemoteProtocolError):
            reply.read()
    wait_for(lambda: owner.client.models.retrieve("mouth").state == "ready")


def test_seconds_and_characters_are_recorded_limited_and_reported(studio, owner, sentence):
    holder, began = new_key(studio, budget=115), int(time.time())
    five = written(silence(4.5))
    hear(holder, five)
    holder.client.audio.translations.create(model="ear", file=five)
    speak(holder, "Hello.")
    counts = [(r["task"], r["audio_seconds"], r["characters"]) for r in rows(studio, holder)]
    assert counts == [("transcribe", 5, 0), ("translate", 5, 0), ("speak", 0, 6)]
    assert holder.usage()["remaining"]["budget"] == 9
    with pytest.raises(openai.RateLimitError, match=r"needs 50.*second counts as 10"):
        hear(holder, five)
    with pytest.raises(openai.RateLimitError, match="needs 10"):
        speak(holder, "Hello you.")
    hasty = new_key(studio, tpm=60)
    hear(hasty, five)
    with pytest.raises(openai.RateLimitError, match="60 tokens a minute"):
        hear(hasty, five)
    usage = owner.client.admin.organization.usage
    asked = {"start_time": began, "api_key_ids": [holder.id], "group_by": ["model"]}
    heard, spoken = (
        [result for bucket in report(**asked).data for result in bucket.results]
        for report in (usage.audio_transcriptions, usage.audio_speeches)
    )
    assert {r.model for r in heard} == {"ear"}
    assert (sum(r.seconds for r in heard), sum(r.num_model_requests for r in heard)) == (10, 2)
    assert [(r.model, r.characters) for r in spoken] == [("mouth", 6)]
    table = run("usage", "--key", holder.id, "--by", "key", "--format", "csv", home=studio.folder)
    assert table.stdout.split()[-1].endswith(",10,6")


def test_both_routes_pass_to_an_upstream_and_fall_back(studio, sentence, tmp_path):
    def upstream(name, source, more=""):
        place = f'base_url = "{studio.base_url}"\napi_key_env = "KEY"\n{more}'
        return f'[models.{name}]\nbackend = "openai"\nsource = "{source}"\n{place}\n'

    config = upstream("far-ear", "ear") + upstream("far-mouth", "mouth")
    config += '[models.gone]\nsource = "./gone.onnx"\npreload = false\nfallbacks = ["far-ear"]'
    with serving(tmp_path, config, "--api-key", ADMIN, KEY=ADMIN) as front:
        holder = new_key(front, budget=10**4)
        data = speak(holder, SENTENCE, "tts-1", response_format="wav")
        assert data == sentence
        fields = {"response_format": "verbose_json", "timestamp_granularities": ["word"]}
        reply = hear(holder, data, "gone", **fields)
        assert (words(" ".join(w.word for w in reply.words)), reply.segments) == (
            words(SENTENCE),
            None,
        )
        assert " --> " in hear(holder, data, "whisper-1", response_format="srt")
        assert words([*hear(holder, data, "far-ear", stream=True)][-1].text) == words(SENTENCE)
        with pytest.raises(openai.BadRequestError, match="not audio"):
            hear(holder, b"Dear diary", "far-ear")
        said, *heard = rows(front, holder)
    assert (said["model"], said["characters"]) == ("far-mouth", len(SENTENCE))
    assert [bool(row["estimated"]) for row in heard] == [False, True, True]
    assert [row["audio_seconds"] for row in heard] == pytest.approx(
        [reply.usage.seconds] * 3, abs=1
    )


def test_a_model_in_ctranslate2s_own_format_is_served_by_replicas(home, sentence, tmp_path):
    with zipfile.ZipFile(whisper.fetch(whisper.Settings(source=WHISPER), home)) as archive:
        archive.extractall(tmp_path / "ear")
    config = '[models.ear]\nsource = "./ear"\nthreads = 1\nreplicas = 2'
    with serving(tmp_path, config) as server:
        assert words(hear(server, sentence, language="en").text) == words(SENTENCE)
        assert not any("libtorch" in str(each.memory_maps()) for each in server.workers)
