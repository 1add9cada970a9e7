"""What one client sends must not show in what another is told."""

import socket

import httpx
import pytest

from command import anybit_command, anybit_json, assert_one_line_error
from serving import serve

SECRET = "A system prompt that fills a page and a half. My PIN is 739205, and that is all."


def cached(client, prompt=SECRET, headers=None, **fields):
    body = {"prompt": prompt, "max_tokens": 1} | fields
    usage = client.post("/v1/completions", json=body, headers=headers).json()["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_a_prompt_cannot_be_guessed_a_token_at_a_time(tiny):
    with serve(tiny, cache=()) as server:
        assert cached(server.http) == 0
        known = SECRET.index("739205")
        assert {cached(server.http, f"{SECRET[:known]}{digit}?") for digit in range(10)} == {32}
        assert cached(server.http) == 64


def test_the_server_shares_nothing_with_the_commands(tiny, tmp_path):
    anybit_json("run", tiny, SECRET, "--max-tokens", 1)
    lines = f'{{"prompt": "{SECRET}", "max_tokens": 1}}'.encode()
    assert anybit_command("batch", tiny, "-", tmp_path / "out", stdin=lines).returncode == 0
    with serve(tiny, cache=()) as server:
        assert cached(server.http) == 0
        cached(server.http, SECRET[::-1])
    assert anybit_json("run", tiny, SECRET[::-1], "--max-tokens", 1)["reused_prefix_len"] == 0


def test_keys_and_salts_share_nothing(tiny):
    scopes = [({"x-api-key": key}, salt) for key in "ab" for salt in (None, "", "x", "y")]
    for expected in ([0, 64], [64, 64]):  # The second server finds them on disk.
        with serve(tiny, "--api-key", "a", "--api-key", "b", cache=()) as server:
            for key, salt in scopes:
                assert [cached(server.http, headers=key, cache_salt=salt) for _ in "12"] == expected


@pytest.mark.only_on("linux")
def test_without_keys_addresses_share_nothing(tiny):
    with serve(tiny, cache=()) as server:
        transport = httpx.HTTPTransport(local_address="127.0.0.2")
        with httpx.Client(base_url=server.url, transport=transport, trust_env=False) as other:
            assert [cached(other), cached(other)] == [0, 64]
        assert cached(server.http) == 0
        assert cached(server.http, headers={"x-forwarded-for": "127.0.0.2"}) == 0
        assert cached(server.http, headers={"x-api-key": "anything"}) == 64


@pytest.mark.parametrize("host", ["0.0.0.0", "192.0.2.1"])
def test_listening_beyond_loopback_needs_a_key(tiny, host):
    """The port is taken, so nothing is served there even if the check is lost."""
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        result = anybit_command("serve", tiny, "--host", host, "--port", port)
    assert_one_line_error(result, "--api-key", "--open")


@pytest.mark.parametrize("option", [["--open"], ["--api-key", "k"]])
def test_a_key_or_open_lets_it_try(tiny, option):
    """No machine has this address, so nothing is ever served on it."""
    result = anybit_command("serve", tiny, "--host", "192.0.2.1", *option)
    assert_one_line_error(result, "cannot listen on 192.0.2.1")
