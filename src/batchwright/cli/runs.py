"""The commands that take a run's config file."""

import json
import warnings
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import batchwright
from batchwright._engine.core.errors import ArgumentError, BatchwrightWarning, brief, printable, warn

Config = Annotated[Path, Argument(help="The run's YAML file.")]
# One process stands for all ranks, and looks at batches that no model gets.
_WHOLE_RUN: dict[str, Any] = {"rank": 0, "world_size": 1, "format": "numpy", "device": None, "model": None}


def plan(
    config: Config,
    out: Annotated[Path | None, Option("--out", "-o", help="The report. By default it lies beside the config.")] = None,
) -> None:
    """Prepare a run's sources, print each one's tokens, share and passes, and write the run's report."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The run ends after", BatchwrightWarning)  # The report names it below.
        loader = batchwright.from_config(config, **_WHOLE_RUN)
    out = out or config.with_suffix(".html")
    numbers = batchwright.report(loader, out=out)
    sources = numbers["sources"]
    lines = [("source", "tokens", "share", "passes")]
    for name, source in sources.items():
        tokens = f"{'' if source['tokens_are_exact'] else '~'}{source['tokens']:,}"
        lines.append(
            (printable(name, keep="") or "(all)", tokens, f"{source['token_share']:.1%}", f"{source['passes']:.2f}")
        )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for name, *figures in lines:
        print(name.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), sep="  ")
    print(f"{len(loader):,} steps, {sum(source['rows'] for source in sources.values()):,} rows. The report is {out}.")
    if repeated := [brief(name or "the data") for name, source in sources.items() if source["passes"] > 1]:
        print(f"The run repeats {', '.join(repeated)}.")
    for warning in numbers["warnings"].values():
        warn(warning["text"])


def explain(
    config: Config,
    step: Annotated[int, Option(help="The step, counted from 0.")],
    state: Annotated[
        Path | None, Option(help="A loader's state as JSON, or a Trainer's checkpoint, saved after that step.")
    ] = None,
    epoch: Annotated[int | None, Option(help="For a run without steps. The default is the state's, or 0.")] = None,
    text: Annotated[bool, Option(help="Also print the rows as text.")] = False,
) -> None:
    """List the documents of one step, on all ranks, with their files, records and metadata."""
    from batchwright._engine.order.mixture import datasets_of
    from batchwright._engine.store.store import documents_of

    saved = _read_state(state) if state else None
    seed = {"seed": saved["seed"]} if saved and "seed" in saved else {}  # A Trainer may have chosen it.
    loader = batchwright.from_config(config, **_WHOLE_RUN, **seed, micro_batch_size=None)
    if saved is not None:
        loader.load_state_dict(saved)
    if epoch is not None:
        loader.set_epoch(epoch)
    stores = {name: dataset.store for name, dataset in datasets_of(loader.data).items()}
    for segment in loader.explain(step):
        document = stores[segment["source"]][segment["document"] : segment["document"] + 1]
        fields = [field.name for field in documents_of(document).features.metadata]
        metadata = {name: document.metadata(name).tolist()[0] for name in fields}
        parts = [f"row {segment['row']}", segment["source"], f"{segment['file']}, record {segment['record']}"]
        parts += f"{segment['tokens']:,} tokens", json.dumps(metadata, ensure_ascii=False) if metadata else ""
        print(printable("  ".join(filter(None, parts)), keep=""))
    if text:
        batchwright.show(loader, step)


def _read_state(path: Path) -> dict[str, Any]:
    try:
        if path.is_dir():
            callbacks = json.loads((path / "trainer_state.json").read_bytes())["stateful_callbacks"]
            return dict(callbacks["BatchwrightLoaderState"]["args"]["loader"])
        return dict(json.loads(path.read_bytes()))
    except (ValueError, KeyError, TypeError):
        raise ArgumentError(
            f"{path} holds no loader's state. Give a file with json.dumps(loader.state_dict()), or the checkpoint "
            "folder of a Trainer whose loader had steps."
        ) from None
