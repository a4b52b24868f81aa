"""Stores to stream, a server for them, and comparisons with their local originals."""

from contextlib import contextmanager
from pathlib import Path

import numpy as np

import batchwright as bw
from support import write_jsonl
from support.web import Handler, web_server


class KeepingHandler(Handler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True


def random_store(folder, count, mean, *, seed=0, masks=False, shards=4):
    random = np.random.default_rng(seed)
    lengths = random.lognormal(np.log(mean) - 0.5, 1.0, count).astype(int) + 2
    records = [{"input_ids": random.integers(0, 256, length).tolist()} for length in lengths]
    for record in records if masks else ():
        record["loss_mask"] = [token % 3 > 0 for token in record["input_ids"][:-1]] + [True]
    files = [Path(f"{folder}-{number}.jsonl") for number in range(shards)]
    for number, file in enumerate(files):
        write_jsonl(file, records[number * count // shards : (number + 1) * count // shards])
    part_bytes = max(file.stat().st_size for file in files)
    return bw.prepare(files, folder, tokenizer="bytes", workers=1, part_bytes=part_bytes, quiet=True)


def files_of(folder, prefix=""):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {f"{prefix}/{path.relative_to(folder)}": path.read_bytes() for path in paths}


@contextmanager
def served(folder, **options):
    """A server whose `url` is that of the store in `folder`."""
    with web_server(files_of(folder), handler=KeepingHandler, **options) as server:
        server.socket.listen(512)
        server.handle_error = lambda *arguments: None  # Clients hang up on purpose.
        yield server


def names_in(server, ending):
    return sorted(name for name in server.files if name.endswith(ending))


def plain(batch):
    return {key: (np.asarray(value).dtype.name, np.asarray(value).tolist()) for key, value in batch.items()}


def run_of(data, size=4, **options):
    """Each batch, with the state that follows it."""
    loader = bw.Loader(data, size, **{"steps": 12} | options)
    return [(plain(batch), loader.state_dict()) for batch in loader]
