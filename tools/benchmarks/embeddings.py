"""/v1/embeddings with many clients, beside direct batched calls. The clients share the server's cores."""

import base64
import http.client
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np

import dimc
from benchmarks.narrow.texts import paragraphs
from benchmarks.options import Options, serving
from benchmarks.timing import median_milliseconds

CLIENTS = 32
REQUESTS = 10


def client(address: str, model: str, texts: list[str]) -> list[np.ndarray]:
    """It asks for base64, as OpenAI's client does."""
    embeddings = []
    with closing(http.client.HTTPConnection(address)) as connection:
        for text in texts:
            body = {"model": model, "input": text, "encoding_format": "base64"}
            connection.request("POST", "/v1/embeddings", json.dumps(body).encode())
            encoded = json.load(connection.getresponse())["data"][0]["embedding"]
            embeddings.append(np.frombuffer(base64.b64decode(encoded), "<f4"))
    return embeddings


def time(options: Options) -> None:
    artifact = options.built("hf:sentence-transformers/all-MiniLM-L6-v2")
    pipeline = dimc.Pipeline(artifact, threads=options.threads)
    sentences = [each for paragraph in paragraphs() for each in paragraph.split(". ") if 30 < len(each) < 200]
    texts = [sentences[first::CLIENTS][:REQUESTS] for first in range(CLIENTS)]
    with serving(artifact, options) as address, ThreadPoolExecutor(CLIENTS) as pool:
        ask = partial(client, address, artifact.stem)
        calls = [lambda: [*map(pipeline.embed, zip(*texts, strict=True))], lambda: [*pool.map(ask, texts)]]
        if (apart := np.abs(np.swapaxes(calls[0](), 0, 1) - calls[1]()).max()) > 1e-5:
            sys.exit(f"error: the server's embeddings are {apart:.1e} from the direct ones")
        direct, served = median_milliseconds(calls, options.rounds or 5)
    print(f"direct calls of {CLIENTS} sentences: {CLIENTS * REQUESTS / direct * 1000:.0f} sentences/s")
    print(
        f"{CLIENTS} clients of one sentence: {CLIENTS * REQUESTS / served * 1000:.0f} a second ({direct / served:.0%})"
    )
