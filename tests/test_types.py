"""The docs' examples pass mypy, as a user's code would have to, and wrong calls do not."""

import re

from support import ROOT, run_python
from test_docs import BLOCK, PAGES

# Examples use a name again for another thing. The frameworks' own types take minutes to read, and are not ours to fit.
SKIPPED = "torch.*,transformers.*,jax.*,trl.*,grain.*,datasets.*,ray.*,pyarrow.*,huggingface_hub.*,aiohttp.*,rich.*"
CONFIG = f"""
[mypy]
mypy_path = {ROOT / "src"}
follow_imports = silent
ignore_missing_imports = True
check_untyped_defs = True
allow_redefinition = True
disable_error_code = var-annotated
[mypy-{SKIPPED}]
follow_imports = skip
follow_imports_for_stubs = True
"""
RIGHT = """
import batchwright as bw
data = bw.pack(bw.prepare("in", "out", tokenizer="bytes"), 8)
bw.show(bw.pack(data.store[:5], 8))
loader = bw.Loader(data, len(data.store))
print(loader.data.stats, bw.ArgumentError, bw.InputError, bw.StoreError)
"""
WRONG = """
import batchwright as bw
bw.prepare("in", "out", tokenizer=3.5)
bw.pack(bw.pad(bw.open("out")), 8)
bw.Loader(bw.open("out"), 8)
"""


def code_of(page):
    """The blocks that run, each on the page's own lines."""
    text, lines = page.read_text(), []
    for block in BLOCK.finditer(text):
        if not block[1]:
            lines += [""] * (text.count("\n", 0, block.start(2)) - len(lines)) + block[2].splitlines()
    return "\n".join(lines)


def test_examples_pass_mypy_and_wrong_calls_fail(tmp_path):
    programs = {"page_" + page.stem.replace("-", "_"): code_of(page) for page in PAGES} | {
        "right": RIGHT,
        "wrong": WRONG,
    }
    for name, code in programs.items():
        (tmp_path / f"{name}.py").write_text(code)
    (tmp_path / "mypy.ini").write_text(CONFIG)
    printed = run_python("-m", "mypy", ".", cwd=tmp_path, check=False).stdout
    errors = re.findall(r"(\w+\.py:\d+): error", printed)
    assert sorted(set(errors)) == ["wrong.py:3", "wrong.py:4", "wrong.py:5"], printed
