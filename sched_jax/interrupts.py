"""Makes one Ctrl-C end a command within seconds, whatever it is doing.

Python raises KeyboardInterrupt only between bytecodes, and then waits for its threads, while one
call into XLA can take minutes. So a thread also hears the signal, and ends the process by force.
"""

import atexit
import functools
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

import psutil

from .io.folders import discard_unfinished

STATUS = 130
_SECONDS_TO_UNWIND = 2.0
_SECONDS_FOR_WORKERS = 0.5
_CLEAR_LINE_AND_SHOW_CURSOR = b"\r\x1b[2K\x1b[?25h"  # a progress bar hides the cursor

_interrupted = threading.Event()
_announced = threading.Lock()


@functools.cache
def watch(*, quiet: bool = False) -> None:
    """Starts to listen for Ctrl-C. A launcher's worker is `quiet`, since its parent speaks."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        return
    if quiet:
        _announced.acquire()
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.detach())  # written to at once, even during a call into XLA
    signal.signal(signal.SIGINT, _unwind)
    threading.Thread(target=_end_after_signal, args=(reader,), daemon=True).start()
    # This runs after the libraries' own handlers, and spares the wait for XLA's queued work.
    atexit.register(lambda: _interrupted.is_set() and _end())


def announce() -> None:
    """Says that the command was interrupted, unless that has been said."""
    if _announced.acquire(blocking=False):
        print("sched-jax: interrupted", file=sys.stderr, flush=True)


def _unwind(*_: object) -> NoReturn:
    signal.signal(signal.SIGINT, lambda *_: None)  # another would cut the cleaning short
    _interrupted.set()
    if psutil.Process().children():  # a launcher kills its workers, so let them clean up first
        time.sleep(_SECONDS_FOR_WORKERS)
    raise KeyboardInterrupt


def _end_after_signal(reader: socket.socket) -> None:
    while reader.recv(1)[0] != signal.SIGINT:
        continue
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error, ValueError):
            child.send_signal(signal.SIGINT)
    time.sleep(_SECONDS_TO_UNWIND)
    if os.isatty(2):
        os.write(2, _CLEAR_LINE_AND_SHOW_CURSOR)
    _end()


def _end() -> NoReturn:
    try:
        discard_unfinished()
        announce()
    finally:
        os._exit(STATUS)
