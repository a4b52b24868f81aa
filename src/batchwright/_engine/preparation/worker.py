"""The main program of a worker process: receive the task, then run it on each part that arrives."""

import gc
import os
import pickle
import sys
import threading
import traceback
from multiprocessing.connection import Connection

from batchwright._engine.core.errors import BatchwrightError
from batchwright._engine.preparation.task import Task  # Imported now, while the parent loads the tokenizer.


def _exit_with_parent() -> None:
    # Nothing is ever written to this pipe; it closes when the parent ends, in whatever way.
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def portable(error: Exception) -> Exception:
    """An error that survives the way to the parent."""
    if not isinstance(error, BatchwrightError | OSError):
        error.add_note(f"In a worker:\n{traceback.format_exc()}")
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(traceback.format_exc())
    return error


def serve(connection: Connection) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        task: Task = connection.recv()
        gc.freeze()  # Or every full collection would pass over all that was imported.
        while True:
            connection.send(task(connection.recv(), connection.send))
    except (EOFError, ConnectionError):
        return
    except Exception as error:
        connection.send(portable(error))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
