"""Our modules under the import paths of their originals, for programs that cannot change their imports."""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from batchwright._engine.core.errors import BatchwrightError, check_choice

__all__ = ["install"]

_OURS = {
    "aitune.torch.dataloader": "batchwright.samples",
    "gradiend.trainer.core.dataset": "batchwright.gradients",
    "neuralops.data.glue_loader": "batchwright.glue",
    "stainedglass_core.huggingface.data.data_collator": "batchwright.seq2seq",
    "xlstm_jax.dataset.batch": "batchwright.transforms",
    "xlstm_jax.dataset.grain_transforms": "batchwright.transforms",
}


def install(package: str) -> None:
    """Make an original's import path give our module, in the whole process. Call it before you import that package.

    The rest of the package then uses our classes too, so its `isinstance` checks accept them. If the package is not
    installed, the path works all the same.

    Args:
        package: `"aitune"`, `"gradiend"`, `"neuralops"`, `"stainedglass_core"` or `"xlstm_jax"`.

    Examples:
        >>> install("aitune")
        >>> from aitune.torch.dataloader import DataLoaderFactory
    """
    check_choice("package", package, sorted({path.partition(".")[0] for path in _OURS}))
    paths = [path for path in _OURS if path.startswith(f"{package}.")]
    for path in paths:
        if path in sys.modules and sys.modules[path] is not sys.modules.get(_OURS[path]):
            raise BatchwrightError(
                f"{path} is imported already, and other modules may hold its classes. "
                f"Call install({package!r}) before the first import of {package}."
            )
    if not any(isinstance(finder, _Redirect) and finder.paths == paths for finder in sys.meta_path):
        is_absent = package not in sys.modules and importlib.util.find_spec(package) is None
        sys.meta_path.insert(0, _Redirect(paths, makes_parents=is_absent))


class _Redirect(MetaPathFinder, Loader):
    """An import hook that gives our modules for `paths`, and with `makes_parents` empty packages above them.

    An entry in `sys.modules` would not do: Python would neither import its parents nor make it their attribute.
    """

    def __init__(self, paths: list[str], *, makes_parents: bool) -> None:
        self.paths, self._makes_parents = paths, makes_parents

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in self.paths:
            return ModuleSpec(name, self)
        if self._makes_parents and any(inner.startswith(f"{name}.") for inner in self.paths):
            return ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in self.paths:
            # An import gives whatever it finds here afterwards.
            sys.modules[module.__name__] = importlib.import_module(_OURS[module.__name__])
