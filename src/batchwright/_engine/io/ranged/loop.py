"""The thread on which a process makes its requests, and the connections that all its stores share."""

import asyncio
import atexit
import os
import selectors
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

# At 30 ms each, this many allow more requests a second than one core can make.
CONNECTIONS = 192


class Network:
    """Get it from `network()`."""

    def __init__(self) -> None:
        # A forked child would share an epoll with its parent, and could disturb it. poll keeps nothing in the kernel.
        self._loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        self._connector: Any = None
        self._process = os.getpid()
        threading.Thread(target=self._loop.run_forever, name="batchwright-network", daemon=True).start()
        atexit.register(self._close)

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def connector(self) -> Any:
        """For coroutines on this thread alone."""
        if self._connector is None:
            from aiohttp import TCPConnector

            self._connector = TCPConnector(limit=CONNECTIONS)
        return self._connector

    def _close(self) -> None:
        async def close() -> None:
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
            await self._connector.close()

        if self._connector is not None and self._process == os.getpid():
            with suppress(Exception):
                self.submit(close()).result(timeout=1)


# By process id. A child keeps its parent's, because collecting it would close connections that the parent uses.
_networks: dict[int, Network] = {}


def network() -> Network:
    process = os.getpid()
    return _networks.get(process) or _networks.setdefault(process, Network())
