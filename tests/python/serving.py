"""Running `anybit serve` as a user does."""

import json
import os
import queue
import re
import socket
import subprocess
import threading
import time
from contextlib import contextmanager

import anthropic
import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from command import ANYBIT

CHAT = "/v1/chat/completions"
HI = {"messages": [{"role": "user", "content": "1"}]}
#: A scripted model goes on for as long as it may not end.
ENDLESS = HI | {"logit_bias": {"256": -100}}

LOG_LINE = re.compile(r"\d\d:\d\d:\d\d [A-Z]+ \S.* (\d{3}|left) \| ")


class Server:
    def __init__(self, process, url):
        self.process = process
        self.url = url
        #: The lines that it has printed for requests, and all others.
        self.log, self.notes = [], queue.Queue()
        self.port = int(url.rpartition(":")[2])
        self.http = httpx.Client(base_url=url, timeout=60, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=url, api_key="key", max_retries=0)

    def read_output(self):
        for line in self.process.stdout:
            (self.log.append if LOG_LINE.match(line) else self.notes.put)(line)

    def metrics(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return {":".join([s.name, *s.labels.values()]): s.value for s in samples}

    def prompt(self, body, path="/apply-template"):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()["prompt"]

    def says(self, model, text="1", **fields):
        body = {"model": str(model), "messages": [{"role": "user", "content": text}]}
        response = self.http.post(CHAT, json=body | fields)
        assert response.status_code == 200, response.text
        return response.json()["choices"][0]["message"]["content"]

    def loaded(self):
        return sorted(model["name"] for model in self.http.get("/api/ps").json()["models"])

    def events(self, path, body, **options):
        text = self.http.post(path, json=body | {"stream": True}, **options).text
        return [json.loads(data) for data in re.findall(r"(?m)^data: (\{.*)", text)]

    def wait_until(self, **wanted):
        for _ in range(3000):
            now = self.metrics()
            if all(now[f"anybit_{name}"] == value for name, value in wanted.items()):
                return now
            time.sleep(0.01)
        raise AssertionError(f"never {wanted}: {now}")


@contextmanager
def connection(server, body, path=CHAT):
    """A request that is sent, and whose client leaves at the end."""
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(head.encode() + data)
        yield client


@contextmanager
def serve(model, *options, cache=("--no-cache",), program=ANYBIT, files=None, **environment):
    """It must end well, and print only its log after its address: no traceback.

    `model` may be a list. `files` limits its file descriptors.
    """
    limit = ["sh", "-c", f'ulimit -n {files} && exec "$@"', "-"] if files else []
    models = model if isinstance(model, list) else [model]
    command = [*limit, program, "serve", *models, "--port", "0", *cache, *options]
    with subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | environment,
    ) as process:
        try:
            line = process.stdout.readline()
            found = re.search(r"http://127\.0\.0\.1:\d+$", line)
            if not found:
                process.kill()
            assert found, line + process.stdout.read()
            server = Server(process, found[0])
            reading = threading.Thread(target=server.read_output)
            reading.start()
            yield server
            process.terminate()
            process.wait(60)
            reading.join()
            printed = "".join(server.notes.queue)
            assert not printed, f"the server has printed:\n{printed[:4000]}"
            assert process.returncode == 0
        finally:
            process.kill()
