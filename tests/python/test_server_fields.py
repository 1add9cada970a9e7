"""A field that asks for a limit or a constraint is honoured or refused, and null is not given."""

import json

import pytest

from scripted import write_scripted
from serving import CHAT, HI, serve

ROUTES = {
    CHAT: HI,
    "/v1/completions": {"prompt": "1"},
    "/v1/responses": {"input": "1"},
    "/v1/messages": HI,
}
SEVEN = {"const": 7}
IN_SCHEMA = {"type": "json_schema", "schema": SEVEN}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted") / "m"
    with serve(write_scripted(folder, {"1": ["red", " green", " blue"]})) as started:
        yield started


def text_of(response):
    assert response.status_code == 200, response.text
    made = response.json()
    if "choices" not in made:
        return made.get("output", [made])[0]["content"][0]["text"]
    return made["choices"][0].get("text") or made["choices"][0]["message"]["content"]


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"max_tokens": 1, "max_completion_tokens": None}, "red"),
        ({"max_tokens": None, "max_completion_tokens": 1}, "red"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "red"),
        ({"max_new_tokens": 2}, "red green"),
        ({"max_output_tokens": 2, "n_predict": -1}, "red green"),
        ({"n_predict": 1}, "red"),
        ({"stop": None, "stop_sequences": ["ee"]}, "red gr"),
        ({"json_schema": None, "guided_json": SEVEN}, "7"),
        ({"json_schema": SEVEN, "guided_json": SEVEN, "response_format": {"type": "text"}}, "7"),
        ({"guided_json": SEVEN, "response_format": {"type": "json_object"}}, "7"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": SEVEN}}}, "7"),
        ({"response_format": None, "output_format": IN_SCHEMA}, "7"),
        ({"structured_outputs": {"json": SEVEN, "regex": None}}, "7"),
        ({"structured_outputs": {"choice": ["no"]}}, "no"),
        ({"structured_outputs": {"regex": "x{3}"}}, "xxx"),
        ({"json_schema": {"name": "n", "strict": True, "schema": SEVEN}}, "7"),
        ({"response_format": {"type": "json_object", "value": SEVEN}}, "7"),
        ({"guided_json": json.dumps(SEVEN), "grammar": ""}, "7"),
        ({"ebnf": 'root ::= "y"'}, "y"),
    ],
)
def test_it_is_honoured(server, path, fields, text):
    assert text_of(server.http.post(path, json=ROUTES[path] | fields)) == text


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"json_shema": SEVEN}, "json_shema: anybit does not know this field; did you mean json_s"),
        ({"maxTokens": 1}, "did you mean max_tokens"),
        ({"max_token": 1}, "did you mean max_tokens"),
        ({"grammer": "x"}, "did you mean grammar"),
        ({"response_fromat": IN_SCHEMA}, "did you mean response_format"),
        ({"response_format": {"type": "json_schema"}}, "needs its schema"),
        ({"response_format": {"type": "json_schema", "json_schema": SEVEN}}, "needs its schema"),
        ({"response_format": {"type": "json_object", "shema": SEVEN}}, "did you mean schema"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag"),
        ({"json_schema": SEVEN, "guided_json": {"const": 8}}, "have different values"),
        ({"json_schema": {"const": 8}, "response_format": IN_SCHEMA}, "given twice"),
        ({"json_schema": {"answer": "string"}}, "no keyword such as type"),
        ({"min_tokens": 5}, "min_tokens"),
        ({"min_new_tokens": 5}, "min_new_tokens: anybit does not support"),
        ({"include_stop_str_in_output": True}, "include_stop_str_in_output"),
        ({"options": {"temperature": 0}}, "options.temperature"),
        ({"documents": [{"text": "a"}]}, "documents"),
        ({"stop_token_ids": [5]}, "stop_token_ids"),
        ({"options": {"num_predict": 1}}, "options.num_predict"),
        ({"extra_body": {"guided_json": SEVEN}}, "extra_body.guided_json"),
        ({"format": "json"}, "response_format"),
    ],
)
def test_it_is_refused(server, path, fields, cause):
    response = server.http.post(path, json=ROUTES[path] | fields)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_one_protocols_field_is_not_dropped_by_another(server):
    for path, fields in [
        (CHAT, {"system": "Be brief."}),
        (CHAT, {"text": {"format": IN_SCHEMA}}),
        (CHAT, {"output_config": {"format": IN_SCHEMA}}),
        (CHAT, {"input": "The secret is 4."}),
        (CHAT, {"add_generation_prompt": False}),
        (CHAT, {"messages": [{"role": "user", "content": "1", "images": ["aGk="]}]}),
        ("/v1/completions", HI),
    ]:
        response = server.http.post(path, json=ROUTES[path] | fields)
        assert next(iter(fields)) in response.json()["error"]["message"]


@pytest.mark.parametrize("path", ROUTES)
def test_harmless_fields_and_nulls_pass(server, path):
    harmless = {"user": "u", "store": True, "step": 3, "schema_id": 1, "cache_prompt": True}
    harmless |= {"min_tokens": 0, "ignore_eos": False, "options": {"num_ctx": 9}, "label": "x"}
    assert text_of(server.http.post(path, json=ROUTES[path] | harmless)) == "red green blue"
    api = server.http.get("/openapi.json").json()
    name = api["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    fields = api["components"]["schemas"][name["$ref"].rpartition("/")[2]]["properties"]
    body = json.dumps(dict.fromkeys(fields) | ROUTES[path])
    assert text_of(server.http.post(path, content=body)) == "red green blue"
