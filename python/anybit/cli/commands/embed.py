"""Turn texts into vectors, for search."""

import argparse
import json

import anybit
from anybit.cli.documents import add_file_argument, read_documents
from anybit.cli.model_options import add_model_arguments, between, load_model
from anybit.system.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("texts", nargs="*", metavar="TEXT", help="each gives one vector")
    add_file_argument(parser, "one more text, after the others")
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", metavar="TEXT", help="put this before each text")
    prompt.add_argument("--prompt-name", metavar="NAME", help="or the model's own, such as query")
    parser.add_argument(
        "--dimensions", type=between(1, 2**24), metavar="N", help="keep the first N elements"
    )
    parser.add_argument(
        "--truncate", action="store_true", help="cut a text that is past the model's limit"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def main(args: argparse.Namespace) -> int:
    texts = [*args.texts, *read_documents(args.file)]
    if not texts:
        raise anybit.InvalidArgument("give a text or more to embed")
    options = {"prompt": args.prompt, "prompt_name": args.prompt_name, "truncate": args.truncate}
    vectors = load_model(args).embed(texts, dimensions=args.dimensions, progress=True, **options)
    if args.json:
        say(json.dumps({"embeddings": vectors.tolist()}))
    else:
        say("\n".join(" ".join(map(str, vector)) for vector in vectors))
    return 0
