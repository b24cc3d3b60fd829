"""Keeps compiled programs on disk, in JAX's own cache, which finds one only by what it computes."""

import functools
import os
from contextlib import suppress

import jax

_LEAST_SECONDS = 0.1  # of compiling, for a program to be kept; JAX's own default is a second


@functools.cache
def keep_compiled_programs() -> None:
    """Turns the cache on for this process, unless the user gave it a folder or turned it off."""
    settings = jax.config.values
    if not settings["jax_enable_compilation_cache"]:
        return
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ and (
        settings["jax_persistent_cache_min_compile_time_secs"] == 1
    ):
        jax.config.update("jax_persistent_cache_min_compile_time_secs", _LEAST_SECONDS)
    if settings["jax_compilation_cache_dir"] is not None:
        return
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.path.join(home, "sched_jax")
    with suppress(OSError):
        os.makedirs(folder, mode=0o700, exist_ok=True)
    if os.access(folder, os.W_OK):
        from jax.experimental.compilation_cache import compilation_cache

        compilation_cache.set_cache_dir(folder)
        compilation_cache.reset_cache()  # JAX may have found already that there was none
