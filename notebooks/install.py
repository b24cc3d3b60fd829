# This cell comes from notebooks/install.py.
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

# Where to install from: "git+https://..." for the repository, or the path of a clone or a wheel.
# If it is empty, Colab asks you to upload the wheel that `pip wheel --no-deps .` makes in a clone.
SOURCE = ""

if importlib.util.find_spec("sched_jax") is None:
    if not SOURCE and "google.colab" in sys.modules:
        SOURCE = next(iter(importlib.import_module("google.colab.files").upload()), "")
    if not SOURCE:
        raise SystemExit("sched_jax is not installed: set SOURCE above, or upload a wheel.")
    has_tpu = any(name.startswith(("COLAB_TPU", "TPU_")) for name in os.environ)
    extra = "[cuda]" if shutil.which("nvidia-smi") else "[tpu]" if has_tpu else ""
    where = SOURCE if "://" in SOURCE else Path(SOURCE).resolve().as_uri()
    # A package that is already loaded breaks if its files change, so it keeps its version.
    loaded = sys.modules.keys() & {"numpy", "scipy", "pandas", "pyarrow", "matplotlib", "jax"}
    pins = [f"{name}=={importlib.metadata.version(name)}" for name in sorted(loaded)]
    install = [sys.executable, "-m", "pip", "install", "--quiet", f"sched-jax{extra} @ {where}"]
    done = subprocess.run([*install, *pins], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"Could not install from {SOURCE}:\n{done.stderr}")
    importlib.invalidate_caches()
    # Colab starts with a chardet that is too old to keep, and it would hide the new one.
    for name in [name for name in sys.modules if name.partition(".")[0] == "chardet"]:
        del sys.modules[name]

SMALL = "SCHED_JAX_SMALL" in os.environ  # the tests run every notebook at small sizes
