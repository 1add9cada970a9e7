"""Running `anybit serve` as a user does."""

import re
import subprocess
import time
from contextlib import contextmanager

import anthropic
import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from command import ANYBIT


class Server:
    def __init__(self, process, url):
        self.process = process
        self.url = url
        self.port = int(url.rpartition(":")[2])
        self.http = httpx.Client(base_url=url, timeout=60, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=url, api_key="key", max_retries=0)

    def metrics(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return {":".join([s.name, *s.labels.values()]): s.value for s in samples}

    def wait_until(self, **wanted):
        for _ in range(3000):
            now = self.metrics()
            if all(now[f"anybit_{name}"] == value for name, value in wanted.items()):
                return now
            time.sleep(0.01)
        raise AssertionError(f"never {wanted}: {now}")


@contextmanager
def serve(model, *options, cache=("--no-cache",), program=ANYBIT):
    """It must end well, and print nothing after its address: no prompt and no traceback."""
    command = [program, "serve", model, "--port", "0", *cache, *options]
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            line = process.stdout.readline()
            found = re.search(r"http://127\.0\.0\.1:\d+$", line)
            assert found, line + process.stdout.read()
            yield Server(process, found[0])
            process.terminate()
            assert process.communicate(timeout=60)[0] == ""
            assert process.returncode == 0
        finally:
            process.kill()
