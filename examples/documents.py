"""Answers a question about a folder of text files, with three models behind one port.

    pip install langchain-ollama langchain-cohere langchain-text-splitters
    anybit serve HuggingFaceTB/SmolLM2-360M-Instruct sentence-transformers/all-MiniLM-L6-v2 \\
        cross-encoder/ms-marco-MiniLM-L6-v2 &
    python examples/documents.py docs "Which option limits the size of the prefix cache?"

It uses only LangChain's stock classes, and nothing of anybit's.
"""

import argparse
from pathlib import Path

from langchain_cohere import CohereRerank
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_ollama import ChatOllama, OllamaEmbeddings
from langchain_text_splitters import RecursiveCharacterTextSplitter


def main() -> None:
    parser = argparse.ArgumentParser(description="Answers a question about a folder of text files.")
    parser.add_argument("folder", type=Path, help="its .md and .txt files are read")
    parser.add_argument("question")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--model", default="SmolLM2-360M-Instruct")
    parser.add_argument("--embedder", default="all-MiniLM-L6-v2")
    parser.add_argument("--reranker", default="ms-marco-MiniLM-L6-v2")
    args = parser.parse_args()

    files = sorted(file for file in args.folder.rglob("*") if file.suffix in (".md", ".txt"))
    # The embedder reads 256 tokens, and the server refuses a longer text.
    passages = RecursiveCharacterTextSplitter(chunk_size=400, chunk_overlap=40).create_documents(
        [file.read_text(encoding="utf-8-sig") for file in files],
        [{"source": str(file)} for file in files],
    )
    if not passages:
        parser.error(f"{args.folder} has no .md or .txt file with any text")
    store = InMemoryVectorStore(OllamaEmbeddings(model=args.embedder, base_url=args.url))
    for first in range(0, len(passages), 256):
        store.add_documents(passages[first : first + 256])

    reranker = CohereRerank(model=args.reranker, base_url=args.url, cohere_api_key="none", top_n=3)
    best = reranker.compress_documents(store.similarity_search(args.question, 20), args.question)

    context = "\n\n".join(passage.page_content for passage in best)
    prompt = f"{context}\n\nAnswer from the text above, in one sentence: {args.question}"
    chat = ChatOllama(model=args.model, base_url=args.url, temperature=0, num_predict=200)
    for piece in chat.stream(prompt):
        print(piece.content, end="", flush=True)
    print("\n\nFrom:", ", ".join(dict.fromkeys(passage.metadata["source"] for passage in best)))


if __name__ == "__main__":
    main()
