"""Turn speech into text, with Whisper."""

import argparse
import contextlib
import json
import shutil
import tempfile

import anybit
from anybit.cli.documents import file_argument
from anybit.cli.model_options import add_model_arguments, load_model
from anybit.cli.output import note
from anybit.llm.speech import Transcriber, expect_speech_model, run_together
from anybit.media.sound import Audio, Recording
from anybit.media.transcript import FORMATS
from anybit.system.files import name_of, standard_input
from anybit.system.progress import above_bars, progress_bar
from anybit.system.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "audio",
        type=file_argument,
        metavar="AUDIO",
        help="a sound or video file; - is standard input",
    )
    parser.add_argument("--language", metavar="CODE", help="such as de (default: it is detected)")
    parser.add_argument("--translate", action="store_true", help="write it in English")
    parser.add_argument("--prompt", metavar="TEXT", help="names and spellings to expect")
    form = parser.add_mutually_exclusive_group()
    form.add_argument(
        "--format",
        type=str.lower,
        choices=list(FORMATS),
        default="text",
        help="srt and vtt are subtitles (default: text, with a line for each segment)",
    )
    form.add_argument("--json", action="store_true", help="print one JSON object, with the times")


def _transcribe(args: argparse.Namespace, audio: Audio) -> None:
    """Each segment is printed as it comes."""
    expect_speech_model(model := load_model(args))
    options = {name: getattr(args, name) for name in ("language", "translate", "prompt")}
    transcriber = Transcriber(anybit.Engine(model), audio, name=name_of(args.audio), **options)
    transcript, (text, write), shown = transcriber.transcript, FORMATS[args.format], 0
    with progress_bar("transcribing", enabled=True, delay=0.5) as report:
        for _ in run_together([transcriber], report):
            text += "".join(map(write, transcript.segments[shown:]))
            if text and not args.json:
                with above_bars():
                    say(text, end="")
            text, shown = "", len(transcript.segments)
    if args.json:
        say(json.dumps(transcript.as_json()))
    elif not shown:
        note("no speech was heard")


def main(args: argparse.Namespace) -> int:
    with contextlib.ExitStack() as stack:
        audio = args.audio
        if audio is None or audio.is_fifo():  # Some formats have their index at their end.
            source = stack.enter_context(audio.open("rb")) if audio else standard_input().buffer
            shutil.copyfileobj(source, audio := stack.enter_context(tempfile.TemporaryFile()))
            audio.seek(0)
        else:  # A bad file is refused before the model is downloaded.
            stack.enter_context(contextlib.closing(Recording(audio))).peek(1)
        _transcribe(args, audio)
    return 0
