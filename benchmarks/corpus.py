"""Real text that does not repeat: the public texts, where present, and the installed Python source."""

import json
import sysconfig
from pathlib import Path

from benchmarks.harness import SHARED_DATA, SMOKE, WORK

MEGABYTES = 2 if SMOKE else 101
_DOCUMENT_CHARACTERS = 3000


def _documents():
    """Files are cut at line ends into documents about as long as a web page."""
    sources = sorted(Path(sysconfig.get_path("purelib")).rglob("*.py"))
    seen = set()
    # Every seventh file first, so that the code comes from many packages.
    for path in (*sorted(SHARED_DATA.glob("text/**/*.txt")), *(p for start in range(7) for p in sources[start::7])):
        text, start = path.read_text(encoding="utf-8-sig", errors="replace"), 0
        while start < len(text):
            stop = text.find("\n", start + _DOCUMENT_CHARACTERS) + 1 or len(text)
            if (document := text[start:stop]) not in seen:
                seen.add(document)
                yield document
            start = stop


def corpus(megabytes=MEGABYTES):
    """A JSONL file with that much text."""
    path = WORK / f"corpus-{megabytes}.jsonl"
    if not path.exists():
        lines, size = [], 0
        for document in _documents():
            lines.append(json.dumps({"text": document}, ensure_ascii=False) + "\n")
            size += len(document.encode())
            if size >= megabytes * 1e6:
                break
        else:
            raise RuntimeError(f"Only {size / 1e6:.0f} MB of text is installed.")
        path.write_text("".join(lines), encoding="utf-8")
    return path
