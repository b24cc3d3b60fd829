"""Cuts a batch of replicas into chunks, and runs those on all cores, devices and hosts."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Int

from . import hosts
from .compiler import Compiler
from .devices import on_cpu, usable_cores

Result = TypeVar("Result")
# Gets a chunk's rows of the batch, with -1 for padding, and an event that asks it to give up.
ChunkFn = Callable[[Int[np.ndarray, " chunk"], threading.Event], Result]


@dataclass(kw_only=True)
class HostLoop:
    """The base class of what runs replicas from the host, for `compare` and for training."""

    # Accelerators step a chunk's replicas side by side. A CPU core is much faster taking them one
    # after another, since it can then skip whatever a replica does not need.
    vectorised: bool = field(default_factory=lambda: not on_cpu())
    cores: int = field(default_factory=usable_cores)
    compiler: Compiler = field(default_factory=Compiler)

    @property
    def devices(self) -> int:
        return jax.local_device_count() if self.vectorised else 1

    def prepare(
        self, program: Callable[..., Any], *arguments: Any, **static: Any
    ) -> Callable[..., Any]:
        """Compiles a function of a chunk, which takes the keywords `vectorised` and `devices`."""
        layout = {"vectorised": self.vectorised, "devices": self.devices}
        return self.compiler.prepare(program, *arguments, **layout, **static)

    def chunk_size(self, count: int, on_a_core: int, most_on_a_device: int) -> int:
        if not self.vectorised:  # the same for any number of replicas, so one program serves all
            return on_a_core
        return self.devices * min(-(-count // (hosts.count() * self.devices)), most_on_a_device)

    def in_chunks(
        self, tasks: Mapping[str, ChunkFn[Result]], count: int, size: int
    ) -> dict[str, list[Result]]:
        """Runs each task on each chunk of `count` rows. An error in one stops the others."""
        padded = np.arange(-(-count // size) * size, dtype=np.int32)
        chunks = list(np.where(padded < count, padded, -1).reshape(-1, size))
        results = hosts.shared(lambda own: self._on_this_host(tasks, own), chunks)
        return {name: [of_chunk[name] for of_chunk in results] for name in tasks}

    def _on_this_host(
        self, tasks: Mapping[str, ChunkFn[Result]], chunks: list[np.ndarray]
    ) -> list[dict[str, Result]]:
        stop = threading.Event()
        with ThreadPoolExecutor(1 if self.vectorised else self.cores) as pool:
            try:
                futures = [
                    {name: pool.submit(task, chunk, stop) for name, task in tasks.items()}
                    for chunk in chunks
                ]
                every = [future for of_chunk in futures for future in of_chunk.values()]
                for future in wait(every, return_when=FIRST_EXCEPTION).done:
                    future.result()
            finally:
                stop.set()
                pool.shutdown(cancel_futures=True)
        return [{name: of_chunk[name].result() for name in tasks} for of_chunk in futures]
