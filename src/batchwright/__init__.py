"""Raw files in, model-ready batches out, for PyTorch and JAX."""

import ast as _ast
from importlib import import_module as _import_module
from pathlib import Path as _Path

__version__ = "0.3.0"

# Every command and every worker imports the package and needs only a part of the engine, so names are imported on first
# use. `__init__.pyi` says from where.
_IMPORTS = {
    alias.name: (statement.module, alias.name)
    for statement in _ast.parse(_Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(statement, _ast.ImportFrom)
    for alias in statement.names
}
_IMPORTS["open"] = _IMPORTS.pop("open_store")

__all__ = sorted(_IMPORTS)


def __getattr__(name: str) -> object:
    if name not in _IMPORTS:
        raise AttributeError(f"module 'batchwright' has no attribute {name!r}")
    module, attribute = _IMPORTS[name]
    globals()[name] = getattr(_import_module(module), attribute)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
