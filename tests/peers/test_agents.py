"""Real agents and frameworks, run as docs/agents.md says, each in an empty environment."""

import json
import re
import subprocess
import sys

import pytest

from anybit import hub
from checkpoints import ROOT
from scripted import in_pieces, write_scripted
from serving import serve

CODEX = ROOT / "build/codex/bin/codex"
AIDER = ROOT / "build/aider/bin/aider"
RECIPES = (ROOT / "docs/agents.md").read_text()
#: The model calls until it has seen a result.
TEMPLATE = """{# <tool_call> #}{{ tools | tojson }}
{% for m in messages %}{{ m.content }}{% endfor %}
{{- '2' if messages[-1].role == 'tool' and 'EXPECTED' in messages[-1].content else '1' }}"""
QUIET = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}


def recipe(title, language, server):
    section = RECIPES.partition(f"\n## {title}\n")[2]
    code = re.search(rf"(?s)```{language}\n(.*?)```", section)[1]
    return code.replace("http://127.0.0.1:8000", server.url)


def alone(*command, home, **environment):
    result = subprocess.run(
        list(map(str, command)),
        cwd=home,
        env={"HOME": str(home), "PATH": "/usr/bin:/bin"} | QUIET | environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=1200,
        check=False,
    )
    return result.stdout, result.stderr


def calling(folder, name, arguments, expected, answer="All is done."):
    call = f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"
    scripts = {"1": in_pieces(call), "2": [answer]}
    return write_scripted(folder, scripts, TEMPLATE.replace("EXPECTED", expected))


def codex(server, home, *options):
    silent = "check_for_update_on_startup = false\nanalytics.enabled = false\n"
    silent += 'feedback.enabled = false\notel.exporter = "none"\n'
    (home / "config.toml").write_text(silent + recipe("Codex", "toml", server))
    options = ("--skip-git-repo-check", "--sandbox", "danger-full-access", *options)
    return alone(CODEX, "exec", *options, home=home, CODEX_HOME=str(home))


PATCH = "*** Begin Patch\n*** Add File: made.txt\n+42\n*** End Patch\n"


@pytest.mark.parametrize(
    ("model", "tool", "arguments", "expected"),
    [
        ("any", "exec_command", {"cmd": "echo $((6*7)) >made.txt; echo ran$((6*7))"}, "ran42"),
        ("gpt-5.2-codex", "apply_patch", {"input": PATCH}, "Success"),
    ],
)
def test_codex_completes_a_task(tmp_path, model, tool, arguments, expected):
    with serve(calling(tmp_path / "m", tool, arguments, expected)) as server:
        printed, told = codex(server, tmp_path, "--model", model, "Make the file.")
    assert printed == "All is done.\n", told
    assert (tmp_path / "made.txt").read_text() == "42\n"
    first, second = (re.search(r"200 . prompt: (\d+) tokens, (\d+)", line) for line in server.log)
    assert int(second[2]) > int(first[1]) - 32


def test_codex_knows_a_full_context(tmp_path):
    with serve(calling(tmp_path / "m", "none", {}, "none")) as server:
        _, told = codex(server, tmp_path, "x" * 100_000)
    assert "ran out of room in the model's context window" in told


@pytest.mark.parametrize("title", ["LangChain", "litellm", "pydantic-ai", "OpenAI's Agents SDK"])
def test_a_framework_calls_a_tool(tmp_path, title):
    model = calling(tmp_path / "m", "weather", {"city": "Oslo"}, "rain", '{"umbrella": true}')
    with serve(model) as server:
        printed, told = alone(sys.executable, "-c", recipe(title, "python", server), home=tmp_path)
    assert re.search("umbrella.*[Tt]rue", printed), told


def test_litellm_knows_a_full_context(tmp_path):
    code = """import litellm, sys
for model, path in [("openai/any", "/v1"), ("anthropic/any", "")]:
    try:
        messages = [{"role": "user", "content": "x" * 100_001}]
        litellm.completion(model, messages, api_base=sys.argv[1] + path, api_key="none")
    except litellm.ContextWindowExceededError:
        print("known")"""
    with serve(calling(tmp_path / "m", "none", {}, "none")) as server:
        printed, told = alone(sys.executable, "-c", code, server.url, home=tmp_path)
    assert printed.count("known") == 2, told


def test_aider_edits_a_file(tmp_path):
    (tmp_path / "a.py").write_text("x = 1\n")
    model = write_scripted(tmp_path / "m", {"1": in_pieces("a.py\n```\nx = 2\n```\n")}, TEMPLATE)
    # Or it would fetch a list of models.
    (tmp_path / ".aider/caches").mkdir(parents=True)
    (tmp_path / ".aider/caches/model_prices_and_context_window.json").write_text('{"none": {}}')
    quiet = "--no-analytics --no-check-update --no-show-release-notes --no-git --no-detect-urls"
    with serve(model) as server:
        command = recipe("aider", "sh", server).strip().replace("aider", str(AIDER), 1)
        printed, told = alone("/bin/sh", "-c", f"{command} {quiet} -m Edit. a.py", home=tmp_path)
    assert (tmp_path / "a.py").read_text() == "x = 2\n", printed + told


THREE_STEPS = """
import json, sys, pydantic
class Delivery(pydantic.BaseModel):
    city: str
    days: int
steps = []
def find_customer(name: str) -> str:
    'Gives the id of the customer with this name.'
    steps.append(name)
    return '{"customer_id": "C-417"}'
def find_order(customer_id: str) -> str:
    'Gives the id of the last order of a customer.'
    steps.append(customer_id)
    return '{"order_id": "O-9052"}' if customer_id == "C-417" else "No such customer."
def track_order(order_id: str) -> str:
    'Tells in which city an order is, and in how many days it arrives.'
    steps.append(order_id)
    return '{"city": "Bergen", "days": 4}' if order_id == "O-9052" else "No such order."
TOOLS, URL = [find_customer, find_order, track_order], sys.argv[1] + "/v1"
RULES = "Call find_customer, then find_order, then track_order, one at a time."
QUESTION = "Where is the last order of the customer Ada Lund, and when does it arrive?"
"""
LOOPS = {
    "pydantic-ai": """
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
model = OpenAIChatModel("any", provider=OpenAIProvider(base_url=URL, api_key="none"))
settings = {"temperature": 0, "parallel_tool_calls": False}
agent = Agent(model, instructions=RULES, tools=TOOLS, output_type=Delivery, model_settings=settings)
found = agent.run_sync(QUESTION).output
""",
    "openai-agents": """
import agents, openai
agents.set_default_openai_client(openai.AsyncOpenAI(base_url=URL, api_key="none"), False)
settings = agents.ModelSettings(temperature=0, parallel_tool_calls=False)
tools = list(map(agents.function_tool, TOOLS))
agent = agents.Agent("a", instructions=RULES, model="any", tools=tools, output_type=Delivery,
                     model_settings=settings)
found = agents.Runner.run_sync(agent, QUESTION).final_output
""",
}


@pytest.fixture(scope="module")
def trained():
    with serve(hub.resolve("HuggingFaceTB/SmolLM3-3B")) as server:
        yield server


@pytest.mark.parametrize("framework", LOOPS)
def test_a_trained_model_gets_through_three_steps(trained, framework, tmp_path):
    code = THREE_STEPS + LOOPS[framework] + "print(json.dumps([steps, found.model_dump()]))"
    printed, told = alone(sys.executable, "-c", code, trained.url, home=tmp_path)
    assert printed, told
    assert json.loads(printed) == [["Ada Lund", "C-417", "O-9052"], {"city": "Bergen", "days": 4}]
