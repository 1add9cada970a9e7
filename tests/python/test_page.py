"""The chat page, in Chromium."""

import json
import math
import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

import anybit
from anybit.hub import resolve
from anybit.llm.options import OLLAMA_DEFAULTS
from checkpoints import WHISPER, edit_json
from command import anybit_command
from recordings import speak
from scripted import in_pieces, write_scripted
from serving import serve
from shelves import saying, write_pdf
from towers import noise, save_tower

MARKDOWN = """<think>hm *so*</think>## Fish
- **one** and `two`

| a | b |
|---|--:|
| c | d |

```python
print("<b>")
```
[docs](https://example.invalid/x)"""
HOSTILE = """<img src=x onerror="document.title='run'"> <script>document.title='run'</script>
<iframe src="/health"></iframe><style>main{display:none}</style><meta http-equiv=refresh content=0>
![leak](https://example.invalid/leak) ![own](/leak) [a](javascript:document.title='run')
[b](JaVaScRiPt&colon;x) [c](data:text/html,x) [d](/api/ps) [e](//x) <vbscript:x> &lt;b&gt;

```"><img src=x>
</code></pre><b>
```
[f]: file:///etc/passwd
[f]"""


@pytest.fixture(scope="module")
def microphone(tmp_path_factory):
    speak(path := tmp_path_factory.mktemp("microphone") / "speech.wav")
    return path


@pytest.fixture(scope="module")
def browser(microphone):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    with sync_playwright() as playwright:
        fake = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
        sound = f"--use-file-for-fake-audio-capture={microphone}"
        yield playwright.chromium.launch(executable_path=program, args=[*fake, sound])


@contextmanager
def opened(browser, server, **options):
    """No script may fail, and nothing may be asked for but the page's own routes."""
    with browser.new_context(**options) as context:
        page, faults = context.new_page(), []
        own = rf"{server.url}/(page/[\w.]+|api/tags|api/chat|v1/audio/transcriptions)?"
        page.on("pageerror", faults.append)
        page.on("request", lambda r: re.fullmatch(own, r.url) or faults.append(r.url))
        page.goto(server.url)
        yield page
        assert not faults


def send(page, text):
    expect(page.get_by_label("Model")).not_to_have_value("")
    count = page.locator("article").count()
    page.get_by_label("Message", exact=True).fill(text)
    page.get_by_label("Message", exact=True).press("Enter")
    expect(page.locator(".figures")).to_have_count(count + 1)
    expect(page.get_by_role("button", name="Send", exact=True)).to_be_visible()


def click(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def test_markdown_and_reasoning(browser, tmp_path):
    model = write_scripted(tmp_path / "m", {"1": in_pieces(MARKDOWN)})
    with (
        serve(model, "--api-key", "secret") as server,
        opened(browser, server, permissions=["clipboard-read"]) as page,
    ):
        expect(page.get_by_role("alert")).to_contain_text("API key")
        page.get_by_label("API key").fill("secret")
        page.get_by_label("API key").press("Tab")
        send(page, "<i>say</i> 1")
        expect(page.locator(".question p")).to_have_text("<i>say</i> 1")
        expect(page.get_by_role("link")).to_have_attribute("href", "https://example.invalid/x")
        shown = page.locator(".answer").locator("h2, li strong, li code, td, pre")
        expect(shown).to_have_text(["Fish", "one", "two", "c", "d", 'print("<b>")'])
        expect(page.get_by_text("hm *so*")).to_be_hidden()
        page.get_by_text("Reasoning", exact=True).first.click()
        expect(page.get_by_text("hm *so*")).to_be_visible()
        expect(page.locator(".figures")).to_contain_text(re.compile(r"\d+ tokens · [\d.]+/s"))
        page.locator(".code").get_by_role("button").click()
        assert page.evaluate("navigator.clipboard.readText()") == 'print("<b>")'


def test_hostile_markdown_stays_text(browser, tmp_path):
    model = write_scripted(tmp_path / "m", {"1": in_pieces(HOSTILE)})
    with serve(model) as server, opened(browser, server) as page:
        send(page, "<img src=x> 1")
        expect(page.locator("pre")).to_have_text("</code></pre><b>")
        expect(page.locator(".answer")).to_contain_text("<script>document.title='run'</script>")
        expect(page.locator(".answer")).to_contain_text("[f]: file:")
        click(page, "Probabilities")
        expect(page.locator(".tokens")).to_contain_text("<img src=x onerror")
        tags = page.evaluate(
            "[...document.querySelectorAll('main *, nav li *')].map(e => e.localName)"
        )
        assert set(tags) <= {
            "article",
            "div",
            "p",
            "br",
            "span",
            "button",
            "pre",
            "code",
            "details",
            "summary",
        }
        assert page.title() == "anybit"


def test_chats_are_kept_and_nothing_is_lost_by_an_edit(browser, tmp_path):
    models = [saying(tmp_path / name, f"I am {name}") for name in "ab"]
    with serve(models) as server, opened(browser, server) as page:
        send(page, "first 1")
        page.get_by_label("Model").select_option(str(models[1]))
        send(page, "second 1")
        page.reload()
        expect(page.locator(".answer")).to_have_text(["I am a", "I am b"])
        expect(page.get_by_label("Model")).to_have_value(str(models[1]))

        page.get_by_role("button", name="Edit").first.click()
        page.get_by_label("Edited message").fill("other 1")
        click(page, "Send again")
        expect(page.locator("#chats li")).to_have_text(["other 1×", "first 1×"])  # noqa: RUF001
        expect(page.locator(".answer")).to_have_text(["I am b"])
        click(page, "first 1")
        page.get_by_label("Model").select_option(str(models[0]))
        click(page, "Regenerate")
        expect(page.locator(".answer")).to_have_text(["I am a", "I am a"])

        page.get_by_label("Message", exact=True).fill("2")
        expect(page.locator(".figures")).to_have_count(2)
        click(page, "Send")
        expect(page.locator(".answer").last).to_contain_text("on and on")
        click(page, "Stop")
        expect(page.locator(".figures").last).to_contain_text("stopped")
        server.wait_until(running=0)

        page.get_by_label("Message", exact=True).fill("x" * 100_001)
        click(page, "Send")
        expect(page.get_by_role("alert")).to_contain_text("context")
        expect(page.get_by_label("Message", exact=True)).to_have_value("x" * 100_001)
        page.once("dialog", lambda dialog: dialog.accept())
        click(page, "Delete")
        expect(page.locator("#chats li")).to_have_count(1)


def test_two_tabs_on_one_chat_lose_nothing(browser, tmp_path):
    with serve(saying(tmp_path / "m", "Yes")) as server, opened(browser, server) as page:
        send(page, "both 1")
        other = page.context.new_page()
        other.goto(page.url)
        expect(other.locator(".answer")).to_have_count(1)
        send(page, "left 1")
        send(other, "right 1")
        for tab, text in ((page, "left 1"), (other, "right 1")):
            tab.reload()
            expect(tab.locator(".question p")).to_have_text(["both 1", text])


def test_an_exported_chat_replays_exactly_on_another_day(browser, tiny, tmp_path):
    template = "{{ strftime_now('%d.%m.%Y') }}{% for m in messages %}{{ m.content }}|{% endfor %}"
    edit_json(tiny / "tokenizer_config.json", chat_template=template)
    write_pdf(tmp_path / "a.pdf", "Café")
    (tmp_path / "b.txt").write_text("é", encoding="utf-16")
    (tmp_path / "c.pdf").write_bytes(b"%PDF-1.4 torn")
    with serve(tiny) as server:
        with opened(browser, server) as page:
            page.clock.set_fixed_time("2001-02-03T12:00:00")
            click(page, "Settings")
            page.get_by_label("System prompt").fill("So.")
            page.get_by_label("Most tokens").fill("9")
            click(page, "Done")
            page.locator("#attached").set_input_files(
                [tmp_path / n for n in ("a.pdf", "b.txt", "c.pdf")]
            )
            expect(page.get_by_role("alert")).to_contain_text("c.pdf cannot be attached: it cannot")
            send(page, "Hi")
            send(page, "More")
            with page.expect_download() as download:
                click(page, "Export")
            download.value.save_as(saved := tmp_path / "chat.json")

        chat = json.loads(saved.read_text())
        system, question, answer, *_ = chat["messages"]
        assert (system["content"], question["content"]) == (
            "So.",
            "a.pdf:\nCafé\n\nb.txt:\né\n\nHi",
        )
        seed = chat["turns"][0]["answer"]["request"]["seed"]
        wanted = anybit.load(tiny).generate(
            f"03.02.2001So.|{question['content']}|",
            raw=True,
            seed=seed,
            **OLLAMA_DEFAULTS,
            max_tokens=9,
            logprobs=5,
        )
        assert wanted.finish() == answer["content"]
        assert (
            b"5 messages were loaded"
            in anybit_command("chat", tiny, stdin=f"/load {saved}\n".encode()).stderr
        )

        chat["turns"][1]["answer"]["request"]["seed"] ^= 1
        saved.write_text(json.dumps(chat))
        with opened(browser, server) as page:
            page.locator("#imported").set_input_files(tmp_path / "b.txt")
            expect(page.get_by_role("alert")).to_contain_text("no saved chat")
            page.locator("#imported").set_input_files(saved)
            click(page, "Replay")
            expect(page.locator(".verdict")).to_have_text(
                ["replayed exactly", "the replay differs"]
            )
            page.get_by_role("button", name="Probabilities").first.click()
            shares = [f"{100 * math.exp(one.logprob):.1f}%" for one in wanted.logprobs]
            assert (
                page.locator(".tokens span").evaluate_all("all => all.map(e => e.title)") == shares
            )
            page.locator(".tokens span").first.dispatch_event("click")
            best = 100 * math.exp(wanted.logprobs[0].alternatives[0][1])
            expect(page.locator(".alternatives span").first).to_have_text(f"{best:.1f}%")


def test_on_a_phone_in_the_dark(browser, tmp_path):
    model = saying(tmp_path / "m", f"{'w' * 200}\n```\n{'x' * 200}\n```")
    phone = {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "color_scheme": "dark"}
    with serve(model) as server, opened(browser, server, **phone) as page:
        send(page, "1")
        expect(page.locator("pre")).to_be_visible()
        for part in ("html", "main"):
            assert page.locator(part).evaluate("e => e.scrollWidth") == 360
        expect(page.locator("body")).to_have_css("background-color", "rgb(23, 25, 28)")
        expect(page.locator("nav")).to_be_hidden()
        page.get_by_label("Show chats").click()
        click(page, "New chat")
        expect(page.locator("article")).to_have_count(0)
        click(page, "Settings")
        page.get_by_label("Theme").select_option("light")
        expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")


def test_a_picture_and_the_microphone(browser, tmp_path):
    save_tower(model := tmp_path / "m", "idefics3")
    noise(90, 60).save(path := tmp_path / "picture.png")
    with serve([model, resolve(WHISPER)]) as server, opened(browser, server) as page:
        expect(page.get_by_label("Model")).not_to_have_value("")
        click(page, "Microphone")
        page.wait_for_timeout(6000)
        click(page, "Microphone")
        message = page.get_by_label("Message", exact=True)
        expect(message).to_have_value(re.compile("we will go"), timeout=60000)
        page.locator("#attached").set_input_files(path)
        expect(page.locator("#files")).to_contain_text("picture.png")
        with page.expect_request("**/api/chat") as asked:
            send(page, "What?")
        assert len(asked.value.post_data_json["messages"][0]["images"]) == 1
        with page.expect_download() as download:
            click(page, "Export")
        saved = json.loads(download.value.path().read_text())
        (bare := tmp_path / "chat.json").write_text(json.dumps({"messages": saved["messages"]}))
        page.locator("#imported").set_input_files(bare)
        expect(page.locator(".question img[alt=picture]")).to_have_js_property("naturalWidth", 90)
