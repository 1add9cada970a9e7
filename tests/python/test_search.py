"""Embeddings and reranking. The oracle is sentence-transformers."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

import anybit
from anybit import hub
from checkpoints import MINILM, PROSE, RERANKER, SMOLLM, byte_tokenizer, edit_json
from command import anybit_command, anybit_json, assert_one_line_error
from families import GEMMA3
from gguf_files import TEXTS as ODD_TEXTS
from gguf_files import byte_level_vocabulary, rewrite_gguf, write_file, write_gguf
from seeded import LLAMA, save_seeded
from serving import serve

PARAGRAPHS = [text for text in PROSE.read_text().split("\n\n") if text][:12]
TEXTS = ["", "a", "a <pad> b", *ODD_TEXTS[:3], *PARAGRAPHS, PROSE.read_text()]
QUERY = " ".join(PARAGRAPHS[3].split()[:9])
ENCODER = {
    "hidden_size": 60,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 5,
    "max_position_embeddings": 303,
}
MODERN_BERT = ENCODER | {
    "model_type": "modernbert",
    "num_hidden_layers": 4,
    "local_attention": 22,
    **dict.fromkeys(["bos_token_id", "cls_token_id"], 0),
    **dict.fromkeys(["eos_token_id", "sep_token_id"], 2),
}
NOMIC_BERT = ENCODER | {"model_type": "nomic_bert"}
EMBEDDING_GEMMA = GEMMA3 | {"use_bidirectional_attention": True, "sliding_window": 22}
GEMMAS_DENSE = [
    {"in_features": a, "out_features": b, "bias": False, "activation_function": torch.nn.Identity()}
    for a, b in [(64, 90), (90, 64)]
]


def cosines(ours, theirs):
    lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    return (ours.astype(float) * theirs).sum(axis=1) / lengths


def small_tokenizer(limit):
    """Like XLM-RoBERTa's."""
    tokenizer = Tokenizer(models.Unigram())
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    trainer = trainers.UnigramTrainer(vocab_size=300, special_tokens=special, unk_token="<unk>")
    tokenizer.train_from_iterator(PARAGRAPHS, trainer)
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>", model_max_length=limit
    )


def save_model(folder, settings, kind=AutoModel, limit=301):
    torch.manual_seed(0)
    model = kind.from_config(AutoConfig.for_model(vocab_size=300, pad_token_id=1, **settings))
    for parameter in model.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    small_tokenizer(limit).save_pretrained(folder)
    return folder


def save_embedder(folder, settings, pooling, *, normalize=True, dense=(), **options):
    base = modules.Transformer(str(save_model(folder / "base", settings)))
    steps = [base, modules.Pooling(settings["hidden_size"], pooling, **options)]
    steps += [modules.Dense(**given) for given in dense]
    steps += [modules.Normalize()] * normalize
    SentenceTransformer(modules=steps, prompts={"query": "Find this: "}).save(str(folder / "whole"))
    return folder / "whole"


@pytest.mark.parametrize("name", [MINILM, "intfloat/e5-small-v2"])
def test_real_embedders_agree_and_a_vector_does_not_depend_on_its_batch(name):
    theirs = SentenceTransformer(name).encode(TEXTS)
    model = anybit.load(name)
    ours = model.embed(TEXTS, truncate=True)
    assert cosines(ours, theirs).min() > 0.9999
    assert np.array_equal(ours, [model.embed(text, truncate=True) for text in TEXTS])
    assert np.array_equal(
        model.embed(TEXTS[::-1] + TEXTS[:2] * 70, truncate=True)[: len(TEXTS)], ours[::-1]
    )
    assert (
        np.abs(anybit.load(name, precision="exact").embed(TEXTS, truncate=True) - theirs).max()
        < 1e-5
    )
    assert (model.quant, anybit.load(name, quant="nf4").quant) == ("none", "nf4")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["answerdotai/ModernBERT-base", "sentence-transformers/all-mpnet-base-v2"]
)
def test_larger_real_embedders_agree(name):
    texts = [*TEXTS[:-1], PROSE.read_text()[:4000]]
    theirs = SentenceTransformer(name).encode(texts)
    assert cosines(anybit.load(name).embed(texts, truncate=True), theirs).min() > 0.9999
    exact = anybit.load(name, precision="exact").embed(texts, truncate=True)
    assert np.abs(exact - theirs).max() < 1e-4 * np.abs(theirs).max()


def test_a_text_past_the_limit_is_refused():
    embedder = anybit.load(MINILM)
    assert embedder.embed("a " * 254).shape == (384,)
    with pytest.raises(anybit.InvalidArgument, match=r"text 1 has 257 tokens.* 256.* truncate"):
        embedder.embed(["a", "a " * 255])
    with pytest.raises(anybit.InvalidArgument, match=r"document 0 with the query has.* truncate"):
        anybit.load(RERANKER).rerank(QUERY, TEXTS[-1:])


def test_a_real_reranker_gives_the_same_ranking():
    oracle = CrossEncoder(RERANKER)
    for query in (QUERY, PARAGRAPHS[0] * 3, PROSE.read_text()):
        theirs = oracle.predict([(query, text) for text in TEXTS[-2:]])
        exact = anybit.load(RERANKER, precision="exact").rerank(query, TEXTS[-2:], truncate=True)
        assert np.abs(exact - theirs).max() < 1e-4
    theirs = oracle.predict([(QUERY, text) for text in PARAGRAPHS])
    model = anybit.load(RERANKER)
    ours = model.rerank(QUERY, PARAGRAPHS)
    assert np.array_equal(ours.argsort(), theirs.argsort())
    assert ours[5] == model.rerank(QUERY, PARAGRAPHS[5:6])[0]


@pytest.mark.parametrize(
    ("settings", "pooling", "options"),
    [
        (ENCODER | {"model_type": "xlm-roberta", "type_vocab_size": 1}, "cls", {}),
        (ENCODER | {"model_type": "bert"}, "max", {"normalize": False}),
        (ENCODER | {"model_type": "bert"}, "mean_sqrt_len_tokens", {"normalize": False}),
        (ENCODER | {"model_type": "bert"}, "weightedmean", {"include_prompt": False}),
        (
            ENCODER | {"model_type": "mpnet"},
            "mean",
            {"dense": [{"in_features": 60, "out_features": 33}]},
        ),
        (MODERN_BERT, "cls", {}),
        (MODERN_BERT | {"norm_bias": True, "mlp_bias": True, "attention_bias": True}, "mean", {}),
        (NOMIC_BERT, "mean", {}),
        (EMBEDDING_GEMMA, "mean", {"dense": GEMMAS_DENSE}),
        (LLAMA | {"model_type": "qwen3", "head_dim": 24}, "lasttoken", {}),
        (LLAMA | {"model_type": "qwen3", "head_dim": 24}, "mean", {"normalize": False}),
    ],
)
def test_pooling_prompts_and_limits_are_those_of_the_files(tmp_path, settings, pooling, options):
    folder = save_embedder(tmp_path, settings, pooling, **options)
    oracle, model = SentenceTransformer(str(folder)), anybit.load(folder, precision="exact")
    for given in ({}, {"prompt_name": "query"}, {"prompt": "Other: "}):
        theirs, ours = oracle.encode(TEXTS, **given), model.embed(TEXTS, truncate=True, **given)
        assert np.abs(ours - theirs).max() < 1e-4 * np.abs(theirs).max()
    assert np.array_equal(ours, [model.embed(text, truncate=True, **given) for text in TEXTS])
    short = oracle.encode(TEXTS, truncate_dim=7, normalize_embeddings=True)
    assert (
        np.abs(model.embed(TEXTS, dimensions=7, normalize=True, truncate=True) - short).max() < 1e-4
    )


@pytest.mark.parametrize(
    "settings",
    [
        ENCODER | {"model_type": "xlm-roberta", "type_vocab_size": 1},
        ENCODER | {"model_type": "mpnet"},
        MODERN_BERT,
        MODERN_BERT | {"classifier_pooling": "mean", "classifier_bias": True},
    ],
)
def test_encoders_rerank(tmp_path, settings):
    folder = save_model(tmp_path, settings | {"num_labels": 1}, AutoModelForSequenceClassification)
    for query in (QUERY, PARAGRAPHS[0], PROSE.read_text()):
        theirs = CrossEncoder(str(folder)).predict([(query, text) for text in TEXTS[1:]])
        ours = anybit.load(folder, precision="exact").rerank(query, TEXTS[1:], truncate=True)
        assert np.abs(ours - theirs).max() < 1e-4


def test_qwen3_reranks_by_its_answer(tmp_path):
    folder = save_seeded(tmp_path, LLAMA | {"model_type": "qwen3", "vocab_size": 300})
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["yes", "no"])
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}|{% endfor %}"
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        model_max_length=700,
        chat_template="{# query document #}" + template + "The answer:",
    ).save_pretrained(folder)
    theirs = CrossEncoder(str(folder)).predict([(QUERY, text) for text in TEXTS[5:]], prompt="Do")
    model = anybit.load(folder, quant="none", precision="exact")
    assert np.abs(model.rerank(QUERY, TEXTS[5:], prompt="Do", truncate=True) - theirs).max() < 1e-4


def test_qwen3s_reranker_in_gguf_has_only_the_heads_rows_for_yes_and_no(tmp_path):
    folder = save_seeded(tmp_path / "m", LLAMA | {"model_type": "qwen3", "vocab_size": 300})
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["yes", "no"])
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}|{% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template).save_pretrained(
        folder
    )
    vocabulary = byte_level_vocabulary(folder, "gpt-2")

    def as_converted(keys, tensors):
        rows = [tokenizer.token_to_id(word) for word in ("yes", "no")]
        tensors["cls.output.weight"] = tensors.pop("output.weight")[0][rows]
        keys |= {"qwen3.pooling_type": 4, "tokenizer.chat_template": template}

    path = rewrite_gguf(
        write_gguf(folder, tmp_path / "a", vocabulary=vocabulary), tmp_path / "b", as_converted
    )
    documents = ["A fish.", "A bird, and another one.", "?"]
    chances = anybit.load(folder, quant="none", precision="exact").rerank(QUERY, documents)
    scores = anybit.load(path, precision="exact").rerank(QUERY, documents)
    assert np.abs(scores - np.log(chances / (1 - chances))).max() < 1e-3


def as_gguf(folder, path, vocabulary, pooling):
    config = json.loads((folder / "config.json").read_text())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    tensors = {}
    for key, data in load_file(folder / "model.safetensors").items():
        if not key.startswith(("pooler", "embeddings.position_ids")):
            tensors[names.get_name(key.removeprefix("roberta."), (".weight", ".bias"))] = data
    if config["model_type"] == "xlm-roberta":
        tensors["position_embd.weight"] = tensors["position_embd.weight"][2:]
    settings = {
        "block_count": config["num_hidden_layers"],
        "context_length": len(tensors["position_embd.weight"]),
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.layer_norm_epsilon": config["layer_norm_eps"],
        "attention.causal": False,
        "pooling_type": pooling,
    }
    squeezed = {name: data.squeeze() if data.ndim > 1 else data for name, data in tensors.items()}
    return write_file(path, "bert", settings, vocabulary, squeezed)


def test_bert_runs_from_gguf(tmp_path):
    folder = hub.resolve(MINILM)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    pieces = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    special = tokenizer.all_special_tokens
    vocabulary = {
        "model": "bert",
        "tokens": [p if p in special else p[2:] if p[:2] == "##" else f"▁{p}" for p in pieces],
        "token_type": [3 if piece in special else 1 for piece in pieces],
    }
    file = as_gguf(folder, tmp_path / "m.gguf", vocabulary, 1)
    ours = anybit.load(file, precision="exact").embed(TEXTS[:-1])
    assert np.abs(ours - SentenceTransformer(MINILM).encode(TEXTS[:-1])).max() < 1e-5


def test_xlm_roberta_reranks_from_gguf(tmp_path):
    settings = ENCODER | {"model_type": "xlm-roberta", "type_vocab_size": 1, "num_labels": 1}
    folder = save_model(tmp_path, settings, AutoModelForSequenceClassification)
    pieces, scores = zip(
        *json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"], strict=True
    )
    types = [3, 3, 3, 2] + [1] * (len(pieces) - 4)
    vocabulary = {
        "model": "t5",
        "tokens": list(pieces),
        "scores": list(scores),
        "token_type": types,
    }
    model = anybit.load(as_gguf(folder, tmp_path / "m.gguf", vocabulary, 4), precision="exact")
    texts = TEXTS[3:]  # The file has no position for the token that pads.
    pairs = [(QUERY, text) for text in texts]
    theirs = CrossEncoder(str(folder)).predict(pairs, activation_fn=torch.nn.Identity())
    assert np.abs(model.rerank(QUERY, texts, truncate=True) - theirs).max() < 1e-4


def test_the_command_and_the_server_give_the_same_vectors():
    wanted = anybit.load(MINILM).embed(TEXTS, truncate=True)
    command = ("embed", MINILM, *TEXTS[:3], "--file", "-")
    assert_one_line_error(anybit_command(*command, stdin=TEXTS[-1].encode()), "text 3", "truncate")
    printed = anybit_json(*command, "--truncate", stdin=TEXTS[-1].encode())
    assert np.array_equal(printed["embeddings"], wanted[[0, 1, 2, -1]])
    lines = anybit_command("embed", MINILM, *TEXTS[:3]).stdout.decode().splitlines()
    assert np.array_equal(np.float32([line.split() for line in lines]), wanted[:3])
    with serve(MINILM) as server:
        for form in ({}, {"encoding_format": "float"}):  # The client asks for base64.
            answer = server.openai.embeddings.create(
                model="any", input=TEXTS, extra_body={"truncate": True}, **form
            )
            assert np.array_equal([item.embedding for item in answer.data], wanted)
        ids = server.openai.embeddings.create(
            model="any", input=[101, 1037, 102], extra_body={"own_token_ids": True}
        )
        assert (ids.usage.prompt_tokens, ids.data[0].embedding) == (3, wanted[1].tolist())
        for path, body, cause in [
            ("embeddings", {"input": []}, "input"),
            ("embeddings", {"input": TEXTS[-1]}, "truncate"),
            ("embeddings", {"input": "a", "trucnate": True}, "did you mean truncate"),
            ("embeddings", {"input": [[9906, 1917]]}, "check_embedding_ctx_length=False"),
            ("embeddings", {"input": [[7] * 300], "own_token_ids": True}, "context length"),
            ("embeddings", {"input": [2**40], "own_token_ids": True}, "token ids"),
            ("embeddings", {"input": "a", "dimensions": 385}, "dimensions"),
            ("embeddings", {"input": "a", "prompt_name": "b"}, "no prompt named"),
            ("embeddings", {"input": "\ud800"}, "UTF-8"),
            ("rerank", {"query": "a", "documents": ["b"]}, "no reranker"),
            ("completions", {"prompt": "a"}, "/v1/embeddings"),
        ]:
            headers = {"content-type": "application/json"}
            refused = server.http.post(f"/v1/{path}", content=json.dumps(body), headers=headers)
            assert (refused.status_code, cause in refused.text) == (400, True), refused.text
        assert server.openai.models.list().data[0].max_model_len == 256


def test_the_server_reranks():
    scores = anybit.load(RERANKER).rerank(QUERY, PARAGRAPHS)
    body = {"query": QUERY, "documents": PARAGRAPHS, "top_n": 3, "return_documents": True}
    with serve(RERANKER) as server:
        results = server.http.post("/v1/rerank", json=body).json()["results"]
        long = {"query": QUERY, "documents": TEXTS[-1:]}
        assert server.http.post("/v2/rerank", json=long).status_code == 200  # As Cohere's cuts.
        assert server.http.post("/v1/rerank", json=long | {"truncate": False}).status_code == 400
    assert results == [
        {"index": i, "relevance_score": scores[i], "document": {"text": PARAGRAPHS[i]}}
        for i in np.argsort(-scores)[:3]
    ]


def test_what_a_model_cannot_do_is_refused_by_name(tmp_path):
    folder = shutil.copytree(hub.resolve(MINILM), tmp_path / "copy")
    assert_one_line_error(anybit_command("run", MINILM, "Hi"), "generates no text")
    assert_one_line_error(anybit_command("embed", hub.resolve(SMOLLM), "Hi"), "gives no embeddings")
    assert_one_line_error(anybit_command("quantize", MINILM, tmp_path / "out"), "as it loads")
    edit_json(folder / "1_Pooling/config.json", pooling_mode_max_tokens=True)
    with pytest.raises(anybit.Unsupported, match="several poolings"):
        anybit.load(folder).embed("a")
    (folder / "modules.json").write_text('[{"type": "models.Dense", "path": "2_Dense"}]')
    with pytest.raises(anybit.Unsupported, match="Dense"):
        anybit.load(folder).embed("a")
    edit_json(folder / "config.json", position_embedding_type="relative_key")
    with pytest.raises(anybit.Unsupported, match="position_embedding_type"):
        anybit.load(folder)
