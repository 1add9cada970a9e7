"""Forks, kills and careless arguments."""

import sys
from typing import get_args, get_type_hints

import pytest

import anybit
from command import run


def test_a_child_runs_that_is_forked_while_a_thread_generates(tiny, tmp_path):
    script = f"""
import itertools, os, signal, threading, anybit
cache = anybit.PrefixCache({str(tmp_path / "cache")!r})
model = anybit.load({str(tiny)!r}, cache=cache)
wanted = model.generate("child " * 20, max_tokens=4).finish()

def work():
    for i in itertools.count():
        model.generate(f"{{i}} " * 20, max_tokens=1).finish()

threading.Thread(target=work, daemon=True).start()
for _ in range(40):
    if (child := os.fork()) == 0:
        signal.alarm(20)
        os._exit(model.generate("child " * 20, max_tokens=4).finish() != wanted)
    if os.waitpid(child, 0)[1]:
        os._exit(1)
os._exit(0)
"""
    run(sys.executable, "-c", script)


def test_the_next_save_removes_what_a_killed_one_left(tiny, tmp_path):
    folder = tmp_path / "sessions"
    folder.mkdir()
    script = f"""
import anybit, os, resource, signal
session = anybit.load({str(tiny)!r}).session()
session.feed(range(100))
if os.fork() == 0:  # The system kills it in the middle of writing.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    session.save({str(folder / "talk")!r})
assert os.WIFSIGNALED(os.wait()[1])
"""
    run(sys.executable, "-c", script)
    assert [file.name != "talk" for file in folder.iterdir()] == [True]
    anybit.load(tiny).session().save(folder / "talk")
    assert [file.name for file in folder.iterdir()] == ["talk"]


def test_none_means_no_limit(tiny):
    model = anybit.load(tiny)
    generation = model.generate("Hi", top_p=None, top_k=None, max_tokens=None)
    assert generation.finish() == model.generate("Hi", max_tokens=999).finish()
    assert generation.stop_reason == "context_full"


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda model: model.generate("Hi", top_p="high"), "top_p"),
        (lambda model: model.generate("Hi", temperature="0"), "temperature"),
        (lambda model: model.generate("Hi", max_tokens=2.5), "max_tokens"),
        (lambda model: model.generate("Hi", seed="1"), "seed"),
        (lambda model: model.generate(None), "prompt"),
        (lambda model: model.perplexity(None), "text"),
        (lambda model: model.session().feed("Hi"), "tokens"),
        (lambda model: model.session().rewind(None), "length"),
        (lambda model: model.session().save(None), "file"),
        (lambda model: anybit.load(model.folder, quant=4), "quant"),
        (lambda _: anybit.load(None), "model"),
        (lambda _: anybit.set_num_threads(None), "threads"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(tiny, call, named):
    with pytest.raises(anybit.InvalidArgument, match=f"^{named} is .*, but must be"):
        call(anybit.load(tiny))


def test_the_typed_choices_are_those_that_work(tiny):
    hints = get_type_hints(anybit.load)
    assert hints["quant"] == anybit.Quant | None
    assert hints["precision"] == anybit.Precision | None
    for name, hint, count in (("quant", anybit.Quant, 6), ("precision", anybit.Precision, 3)):
        choices = get_args(hint)
        assert len(choices) == count
        taken = [getattr(anybit.load(tiny, **{name: x}), name) for x in choices]
        assert taken == [x.replace("auto", "int8") for x in choices]
    assert {"Message", "StopReason"} < set(anybit.__all__)
