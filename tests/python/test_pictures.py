"""Pictures: real weights, awkward files, the cache, and every way in."""

import base64
import json
import struct
import threading
import zlib

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image, ImageDraw

import anybit
from anybit.hub import resolve
from checkpoints import SMOLVLM, edit_json
from command import anybit_command, anybit_json, assert_one_line_error
from serving import CHAT, serve
from towers import TOWERS, TWO, asking, file_of, noise, save_tower

GREEDY = {"max_tokens": 6, "temperature": 0}
PICTURE = noise(90, 60)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tower(path := tmp_path_factory.mktemp("tower"), "idefics3")
    return path


def scores(model, messages):
    (answer := model.generate(messages, logprobs=3, **GREEDY)).finish()
    return answer.logprobs


def test_greedy_tokens_of_smolvlm_are_those_of_transformers(tmp_path):
    for file in resolve(SMOLVLM).iterdir():
        if file.name == "preprocessor_config.json":  # Three tiles, and not thirteen.
            edit_json(tmp_path / file.name, **json.loads(file.read_text()))
            edit_json(tmp_path / file.name, size={"longest_edge": 1024})
        else:
            (tmp_path / file.name).symlink_to(file)
    image = Image.new("RGB", (701, 333), "white")
    ImageDraw.Draw(image).text((60, 90), "Lemon 42", "blue", font_size=130)
    image.save(path := tmp_path / "picture.jpg")
    processor = hf.AutoProcessor.from_pretrained(tmp_path)
    processor.image_processor = hf.Idefics3ImageProcessorPil.from_pretrained(tmp_path)
    messages = asking(Image.open(path), "What does it say?")
    given = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    oracle = hf.AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    wanted = oracle.generate(**given, max_new_tokens=12, do_sample=False)[0].tolist()
    model = anybit.load(tmp_path, quant="none", precision="exact")
    answer = model.generate("What does it say?", images=[path], max_tokens=12, temperature=0)
    assert "Lemon" in answer.finish()
    assert answer.tokens == [t for t in wanted[answer.prompt_tokens :] if t != 49279]
    assert "Lemon" in anybit.load(tmp_path).generate(messages, temperature=0).finish()


@pytest.mark.parametrize("name", sorted(TOWERS.keys() - {"smolvlm", "qwen3-vl-moe", "qwen3.5-moe"}))
def test_the_same_bits_alone_batched_and_cached(tmp_path, name):
    save_tower(tmp_path, name)
    prompts = [TWO, *(asking(noise(90, 60, seed), "What is it? " * 3) for seed in (0, 1)), "Hi"]
    alone = [scores(anybit.load(tmp_path, cache=False), prompt) for prompt in prompts]
    assert alone[1] != alone[2]
    warm = anybit.load(tmp_path)
    assert [one.logprobs for one in warm.generate_many(prompts, logprobs=3, **GREEDY)] == alone
    assert [scores(warm, prompt) for prompt in prompts] == alone


def test_a_second_question_runs_no_tower_even_after_a_restart(folder, tmp_path, monkeypatch):
    file, question = file_of(PICTURE), "And what else is there?"
    with serve(folder, cache=("--cache-dir", tmp_path)) as server:
        server.says("any", [part_for(file), {"type": "text", "text": "What is it?"}], **GREEDY)
    with serve(folder, cache=("--cache-dir", tmp_path)) as server:
        for data, is_known in ((file, True), (file_of(noise(90, 60, 1)), False)):
            content = [part_for(data), {"type": "text", "text": question}]
            usage = server.openai.chat.completions.create(
                model="any", messages=[{"role": "user", "content": content}], **GREEDY
            ).usage
            cached = usage.prompt_tokens_details.cached_tokens
            assert cached > usage.prompt_tokens - 60 if is_known else cached < 12
    model = anybit.load(folder)
    scores(model, asking(file, "What is it?"))
    monkeypatch.setattr(Image, "open", None)
    assert scores(model, asking(file, question)) != scores(model, asking("Look: ", file))


def other_spellings():
    """Each file, and what a viewer shows of it."""
    exif = Image.Exif()
    exif[274] = 6
    yield file_of(PICTURE.rotate(90, expand=True), exif=exif), PICTURE
    yield file_of(PICTURE, "WEBP", lossless=True), PICTURE
    yield file_of(PICTURE.convert("CMYK"), "TIFF"), PICTURE
    yield file_of(palette := PICTURE.quantize(), "GIF"), palette.convert("RGB")
    grey = PICTURE.convert("L")
    yield file_of(Image.fromarray(np.asarray(grey, np.uint16) * 257)), grey.convert("RGB")
    deep = np.asarray(grey, np.uint16) * 257
    deep[:9], (keyed := np.array(grey))[:9] = 1000, 255
    yield file_of(Image.fromarray(deep), transparency=1000), Image.fromarray(keyed)
    yield file_of(PICTURE, exif=b"Exif\0\0junk"), PICTURE
    yield file_of(PICTURE.convert("CMYK"), "TIFF", icc_profile=b"junk"), PICTURE
    # Upside down, and with a resolution that is text.
    tags = struct.pack("<4sIHHHIIHHI4sI", b"II*\0", 8, 2, 274, 3, 1, 3, 282, 2, 3, b"72", 0)
    yield file_of(PICTURE.rotate(180), exif=b"Exif\0\0" + tags), PICTURE
    clear, shown = PICTURE.convert("RGBA"), PICTURE.copy()
    clear.paste((0, 0, 0, 0), (0, 0, 40, 40))
    shown.paste("white", (0, 0, 40, 40))
    yield file_of(clear), shown


def test_files_give_what_a_viewer_shows(folder):
    model = anybit.load(folder)
    for file, shown in other_spellings():
        assert scores(model, asking(file, "?")) == scores(model, asking(shown, "?"))


def part_for(data):
    url = (
        data
        if isinstance(data, str)
        else f"data:image/png;base64,{base64.b64encode(data).decode()}"
    )
    return {"type": "image_url", "image_url": {"url": url}}


def test_the_server_refuses_addresses_and_bad_files(folder, tmp_path):
    (path := tmp_path / "own.png").write_bytes(file := file_of(PICTURE))
    header = b"IHDR" + struct.pack(">II", 50000, 50000) + file[24:29]
    huge = file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]
    with serve(folder) as server:
        for parts, cause in [
            ([part_for(f"{server.url}/health")], "opens no address"),
            ([part_for(path.as_uri())], "opens no address"),
            ([part_for(str(path))], "opens no address"),
            ([{"type": "image", "path": str(path)}], "image"),
            ([part_for(huge)], "pixels"),
            ([part_for(file[:200])], "damaged"),
            ([part_for(b"%!PS-Adobe-3.0")], "none of these formats"),
            ([part_for(b"x")] * 257, "256"),
        ]:
            refusal = server.http.post(
                CHAT, json={"messages": [{"role": "user", "content": parts}]}
            )
            assert refusal.status_code == 400
            assert cause in refusal.text


def test_every_way_in_gives_the_same_answer(folder, tmp_path):
    (path := tmp_path / "a b.png").write_bytes(file := file_of(PICTURE))
    model, data = anybit.load(folder), base64.b64encode(file).decode()
    answers = [model.generate("What?", images=[one], **GREEDY) for one in (path, file, PICTURE)]
    (wanted,) = {answer.finish() for answer in answers}
    flags = "--max-tokens", 6, "--temperature", 0
    assert anybit_json("run", folder, "What?", "--file", path, *flags)["text"] == wanted
    text, url = {"type": "text", "text": "What?"}, part_for(file)["image_url"]["url"]
    source = {"type": "base64", "media_type": "image/png", "data": data}
    block = {"type": "image", "source": source}
    with serve(folder) as server:
        assert server.says("any", [part_for(file), text], **GREEDY) == wanted
        content = [{"type": "input_image", "image_url": url}, text | {"type": "input_text"}]
        response = server.openai.responses.create(
            model="any",
            input=[{"role": "user", "content": content}],
            max_output_tokens=6,
            temperature=0,
        )
        assert response.output_text == wanted
        message = server.anthropic.messages.create(
            model="any",
            messages=[{"role": "user", "content": [block, text]}],
            max_tokens=6,
            extra_body={"temperature": 0},
        )
        assert message.content[0].text == wanted
        body = {"model": "any", "stream": False, "prompt": "What?", "images": [data]}
        options = {"num_predict": 6, "temperature": 0, "repeat_penalty": 1}
        ollama = server.http.post("/api/generate", json=body | {"options": options})
        assert ollama.json()["response"] == wanted

        def tokens_with(result):
            call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
            answer = {"type": "tool_result", "tool_use_id": "a", "content": [text, *result]}
            turns = zip(["user", "assistant", "user"], [[text], [call], [answer]], strict=True)
            messages = [{"role": role, "content": content} for role, content in turns]
            made = server.anthropic.messages.create(model="any", messages=messages, max_tokens=1)
            return made.usage.input_tokens + made.usage.cache_read_input_tokens

        assert tokens_with([block]) > tokens_with([]) + 7 * 16


def test_a_text_model_says_so(tiny, tmp_path):
    PICTURE.save(path := tmp_path / "picture.png")
    assert_one_line_error(anybit_command("run", tiny, "What?", "--file", path), "picture")


def test_other_streams_go_on_while_a_tower_runs():
    """The picture is over a thousand times the work of the text."""
    engine = anybit.Engine(anybit.load(SMOLVLM))
    slow = engine.submit(asking(PICTURE, "What?"), max_tokens=1)
    assert engine.submit("Count to ten.", **GREEDY).finish()
    assert not slow.tokens
    slow.close()


def test_other_streams_go_on_while_a_cancelled_picture_is_decoded(folder, monkeypatch):
    began, may_end, has_ended = (threading.Event() for _ in range(3))

    def decode(_):
        began.set()
        may_end.wait(60)
        has_ended.set()
        return PICTURE

    monkeypatch.setattr("anybit.media.pictures.Picture.decode", decode)
    engine = anybit.Engine(anybit.load(folder))
    slow = engine.submit(asking(PICTURE, "What?"), max_tokens=1)
    assert began.wait(60)
    slow.close()
    engine.submit("Count to ten.", **GREEDY).finish()
    assert not has_ended.is_set()
    may_end.set()
    again = engine.submit(asking(PICTURE, "What?"), max_tokens=1)
    again.finish()
    assert again.tokens
