"""The commands that can leave a store at its URL."""

import pytest

from batchwright._engine.io.cache import cache_folder
from batchwright.cli.commands import show, stats

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("command", "argument"), [(stats, lambda path: [path]), (show, str)], ids=["stats", "show"])
def test_a_command_prints_the_same_and_downloads_nothing(local, server, capsys, command, argument):
    command(argument(str(local.path)))
    expected = capsys.readouterr().out
    command(argument(server.url), stream=True)
    assert capsys.readouterr().out == expected != ""
    assert (cache_folder() / "chunks").exists() and not (cache_folder() / "stores").exists()
