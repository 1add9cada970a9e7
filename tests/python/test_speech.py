"""Whisper, with real weights: against transformers, on awkward files, and through its clients."""

import re
import tracemalloc

import numpy as np
import openai
import pytest
import torch
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration, WhisperProcessor

import anybit
from anybit.hub import resolve
from checkpoints import WHISPER
from command import anybit_command, anybit_json, assert_one_line_error
from recordings import SENTENCE, encoded, speak
from serving import CHAT, HI, serve


@pytest.fixture(scope="module")
def whisper():
    return anybit.load(WHISPER)


@pytest.fixture(scope="module")
def spoken(tmp_path_factory):
    path = tmp_path_factory.mktemp("speech") / "a walk é.wav"
    return path, speak(path)


@pytest.mark.parametrize(
    ("text", "voice", "options", "bands"),
    [
        (f"{SENTENCE} After that, we will have a cup of tea.", "en-us", {}, 80),
        ("Buenos días, señor. Hoy vamos a comer en casa.", "es", {}, 80),
        ("Buenos días, señor.", "es", {"language": "es", "translate": True}, 80),
        (SENTENCE, "en-us", {"prompt": "A report on the weather"}, 80),
        (SENTENCE, "en-us", {}, 128),
    ],
)
def test_greedy_tokens_are_those_of_transformers(tmp_path, text, voice, options, bands):
    samples = speak(path := tmp_path / "speech.wav", text, voice)
    processor = WhisperProcessor.from_pretrained(WHISPER)
    oracle = WhisperForConditionalGeneration.from_pretrained(WHISPER, dtype=torch.float32)
    if bands != 80:  # As the largest models have it. The first layer is stretched to fit.
        first = oracle.model.encoder.conv1.weight
        stretched = torch.nn.functional.interpolate(first.data.transpose(1, 2), bands)
        first.data = stretched.transpose(1, 2).contiguous() * 80 / bands
        oracle.config.num_mel_bins = bands
        processor.feature_extractor = WhisperFeatureExtractor(bands)
        for part in (oracle, processor):
            part.save_pretrained(tmp_path)
    model = anybit.load(WHISPER if bands == 80 else tmp_path, quant="none", precision="exact")
    prompt = options.get("prompt")
    (segments,) = oracle.generate(
        **processor(samples, sampling_rate=16000, return_tensors="pt", return_attention_mask=True),
        language=options.get("language"),
        task="translate" if options.get("translate") else "transcribe",
        prompt_ids=prompt and processor.get_prompt_ids(prompt, return_tensors="pt"),
        return_timestamps=True,
        return_segments=True,
    )["segments"]
    got = model.transcribe(path, **options)
    assert [one.tokens for one in got.segments] == [one["tokens"].tolist() for one in segments]
    assert got.language == voice[:2]


@pytest.mark.parametrize(
    "form",
    [
        ("wav", "pcm_s24le", 44100),
        ("wav", "pcm_f32le", 22050, "mono"),
        ("flac", "flac"),
        ("mp3", "libmp3lame"),
        ("ipod", "aac"),
        ("webm", "libopus"),
    ],
)
def test_every_form_gives_the_words(whisper, spoken, form):
    assert "we will go for" in whisper.transcribe(encoded(spoken[1], *form)).text


def test_a_title_that_is_not_utf8(whisper, spoken):
    wav = spoken[0].read_bytes()
    titled = wav[:36] + b"LIST\x10\0\0\0INFOINAM\x04\0\0\0\xe9t\xe9\0" + wav[36:]
    assert whisper.transcribe(titled).text == whisper.transcribe(wav).text


def test_silence_and_noise_give_no_words(whisper, spoken):
    hiss = np.random.default_rng(0).normal(0, 0.01, 160000)
    quiet = [np.zeros(0), np.zeros(800), np.zeros(900000), hiss, hiss * 10]
    assert [one.text for one in whisper.transcribe(quiet)] == [""] * 5
    assert "we will go" in whisper.transcribe(spoken[1] + 4 * hiss[: len(spoken[1])]).text


@pytest.mark.parametrize("swells", [False, True])
def test_speech_after_nearly_a_window_of_noise(whisper, spoken, swells):
    samples = np.pad(spoken[1], (456000, 16000))
    hiss = np.random.default_rng(0).normal(0, 0.002, len(samples))
    hiss *= 1 + swells * 0.3 * np.sin(np.arange(len(hiss)) / 3000)
    transcript = whisper.transcribe(samples + hiss)
    assert transcript.text.count("Today") == 1
    assert swells or transcript.segments[0].start == pytest.approx(28.5, abs=0.6)


def test_many_files_that_were_joined(whisper, spoken):
    part = encoded(spoken[1][:8000], "mp3", "libmp3lame")
    assert whisper.transcribe(part * 20).duration >= 10


def test_a_long_recording_keeps_its_times_in_flat_memory(whisper, spoken):
    minute = np.pad(spoken[1], (0, 960000 - len(spoken[1])))
    silence = np.zeros(20 * 960000 + 17 * 16000, np.float32)
    file = encoded(np.concatenate([minute, silence, minute]), "flac", "flac", 16000, "mono")
    tracemalloc.start()
    transcript = whisper.transcribe(file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < silence.nbytes / 5
    assert transcript.duration == pytest.approx(22 * 60 + 17)
    assert [one.start for one in transcript.segments if "Today" in one.text] == pytest.approx(
        [0, 21 * 60 + 17], abs=0.5
    )
    assert "00:21:1" in transcript.srt


def test_a_recording_does_not_depend_on_the_others(whisper, spoken):
    three = [spoken[1], spoken[1][8000:], spoken[1] / 2]
    assert whisper.transcribe(three) == list(map(whisper.transcribe, three))


def test_the_command(whisper, spoken, tmp_path):
    wanted = whisper.transcribe(spoken[0])
    assert anybit_json("transcribe", WHISPER, spoken[0]) == wanted.as_json()
    piped = anybit_command("transcribe", WHISPER, "-", "--format=vtt", stdin=spoken[0].read_bytes())
    assert piped.stdout.decode() == wanted.vtt
    (playlist := tmp_path / "list.wav").write_text(f"ffconcat version 1.0\nfile '{spoken[0]}'\n")
    assert_one_line_error(anybit_command("transcribe", WHISPER, playlist), "no sound file")
    assert_one_line_error(anybit_command("run", WHISPER, "Hi"), "transcribe")


def test_the_official_client(whisper, spoken):
    wanted = whisper.transcribe(spoken[0])
    with serve(resolve(WHISPER)) as server:
        audio, given = server.openai.audio, {"model": "whisper-1", "file": spoken[0]}
        create = audio.transcriptions.create
        assert create(**given).text == wanted.text
        assert create(**given, response_format="srt") == wanted.srt
        assert re.match(r"WEBVTT\n\n00:00:00\.000 --> ", create(**given, response_format="vtt"))
        verbose = create(**given, response_format="verbose_json")
        assert [one.model_dump() for one in verbose.segments] == wanted.as_json()["segments"]
        *deltas, done = create(**given, stream=True)
        assert "".join(one.delta for one in deltas) == done.text == wanted.text
        assert "we will go for" in audio.translations.create(**given).text
        for bad, cause in [({"file": b"text"}, "no sound file"), ({"language": "xx"}, "language")]:
            with pytest.raises(openai.BadRequestError, match=cause):
                create(**given | bad)
        assert "audio/transcriptions" in server.http.post(CHAT, json=HI).text
