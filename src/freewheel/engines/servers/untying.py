"""Presents a model whose head is tied to its embeddings as one that has a head of its own.

On a CPU, vLLM keeps a packed copy of a tied head and never reloads it, so it would sample with the old one.
"""

import json
import os
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from freewheel.cache import cache_root

EMBEDDINGS = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
_HEADER_LENGTH = struct.Struct("<Q")


@contextmanager
def untied(folder: Path) -> Iterator[Path]:
    """A temporary folder with links to the weights, and a copy of the embeddings named as the head."""
    cache_root().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_root()) as view:
        for file in folder.glob("model*.safetensors"):
            Path(view, file.name).symlink_to(file)
            _copy_embeddings_as_head(file, Path(view, "head.safetensors"))
        yield Path(view)


def _copy_embeddings_as_head(source: Path, target: Path) -> None:
    """Does nothing unless `source` has the embeddings and no head.

    It copies bytes, since safetensors needs torch to read bf16, and this process doesn't import torch.
    """
    with source.open("rb") as file:
        (header_length,) = _HEADER_LENGTH.unpack(file.read(_HEADER_LENGTH.size))
        header = json.loads(file.read(header_length))
        if EMBEDDINGS not in header or HEAD in header:
            return
        start, end = header[EMBEDDINGS]["data_offsets"]
        file.seek(start, os.SEEK_CUR)
        weights = file.read(end - start)
    entry = header[EMBEDDINGS] | {"data_offsets": [0, end - start]}
    new_header = json.dumps({HEAD: entry}).encode()
    new_header += b" " * (-len(new_header) % 8)  # so that the tensor is aligned
    target.write_bytes(_HEADER_LENGTH.pack(len(new_header)) + new_header + weights)
