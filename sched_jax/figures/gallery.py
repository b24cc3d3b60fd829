"""Computes figures, and writes each as PDF and PNG with its data and its config."""

import hashlib
import io
import json
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from ..errors import InputError, as_tuple, check_choice, check_count, check_flag
from ..io.folders import check_new, check_writable, staged
from ..io.text import read_text
from ..io.versioned import read_versioned, write_file
from ..provenance import versions
from ..report import plots
from .base import Lab
from .catalogue import FIGURES, PAPERS
from .computing import computed
from .networks import Retrained, Shipped
from .page import page

FORMAT_VERSION = 1
_REPLICAS = {"quick": 64, "full": 512}
_MAX_REPLICAS = 16_384
_PAGE = "reproduction.md"
_LABELS = ("panel", "series", "x")


@dataclass(frozen=True, kw_only=True)
class Gallery:
    """conf/figures.yaml explains the keys."""

    out: Path
    figure: object = "all"
    budget: str = "quick"
    replicas: int | None = None
    seed: int = 0
    data: str | None = None
    overwrite: bool = False

    def draw(self) -> Iterator[str]:
        """Checks all the keys, and then yields a line for each figure."""
        lab, names, tables = self._lab(), self._names(), {}
        configs = {name: self._config(name, lab) for name in names}
        stored = {name: self._stored(name, config) for name, config in configs.items()}
        missing = []
        for name, config in configs.items():
            needs = FIGURES[name].needs
            if needs is not None and config["data"] is None:
                yield f"Skipped {name}: it needs data=DIR with {needs.pattern}, from {needs.origin}"
            elif about := stored[name]:
                text = read_text(self.out / f"{name}.csv")
                tables[name] = self._write(name, text, config, about.get("versions"))
                yield f"Wrote {self.out / name}.png from its saved data"
            else:
                missing.append(name)
        with closing(computed(missing, lab)) as arriving:
            for name, text, seconds in arriving:
                tables[name] = self._write(name, text, configs[name], versions())
                yield f"Wrote {self.out / name}.png in {seconds:,.0f} s"
        if self.figure == "all":
            titles = {name: figure.title for name, figure in FIGURES.items()}
            write_file(self.out / _PAGE, page(self._command(), tables, titles))
            yield f"Wrote {self.out / _PAGE}"

    def _lab(self) -> Lab:
        check_choice("budget", self.budget, _REPLICAS)
        check_flag("overwrite", self.overwrite)
        check_writable(self.out)
        replicas = _REPLICAS[self.budget] if self.replicas is None else self.replicas
        return Lab(
            check_count("replicas", replicas, 2, _MAX_REPLICAS),
            check_count("seed", self.seed, 0, 2**30 - 1),
            Retrained(self.out / "training") if self.budget == "full" else Shipped(),
            Path(str(self.data)).expanduser(),
        )

    def _names(self) -> list[str]:
        groups = {"all": FIGURES, **PAPERS}
        names: list[str] = []
        for given in as_tuple(self.figure):
            check_choice("figure", given, [*groups, *FIGURES])
            names += groups.get(str(given), [str(given)])
        return list(dict.fromkeys(names))

    def _config(self, name: str, lab: Lab) -> dict[str, Any]:
        needs, digest = FIGURES[name].needs, None
        if needs and self.data and (paths := sorted(lab.data.glob(needs.pattern))):
            digest = hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
        settings = {
            "figure": name,
            "budget": self.budget,
            "replicas": lab.replicas,
            "seed": lab.seed,
        }
        return settings | {"data": digest}

    def _stored(self, name: str, config: dict[str, Any]) -> dict[str, Any] | None:
        """The record of a finished figure. Refuses to replace one of other settings."""
        if self.overwrite or (FIGURES[name].needs and config["data"] is None):
            return None
        with suppress(InputError):
            stored = read_versioned(self.out / f"{name}.json", "figure", FORMAT_VERSION, "config")
            if stored["config"] == config:
                return stored if (self.out / f"{name}.csv").exists() else None
        for ending in ("png", "pdf", "csv", "json"):
            check_new(self.out / f"{name}.{ending}", overwrite=False)
        return None

    def _write(self, name: str, text: str, config: dict[str, Any], made_by: object) -> pd.DataFrame:
        figure = FIGURES[name]
        note = figure.note
        if figure.reads_a_log and self.budget == "quick":
            note += " Read from a shipped training log."
        try:
            table = pd.read_csv(io.StringIO(text), dtype=dict.fromkeys(_LABELS, str))
            table = table.fillna(dict.fromkeys(_LABELS, ""))
            picture = figure.draw(table)
        except (ValueError, KeyError) as error:
            raise InputError(
                f"{self.out / name}.csv cannot be drawn; set overwrite=true"
            ) from error
        picture.suptitle(f"{figure.title}\n{note}", fontsize="medium")
        about = {"format_version": FORMAT_VERSION, "config": config, "title": figure.title}
        about |= {"note": note, "command": self._command(name), "versions": made_by}
        with staged(self.out, marker=f"{name}.json") as scratch:
            (scratch / f"{name}.png").write_bytes(plots.save(picture, scratch / f"{name}.pdf"))
            (scratch / f"{name}.csv").write_text(text, encoding="utf-8")
            (scratch / f"{name}.json").write_text(json.dumps(about, indent=1) + "\n")
        return table

    def _command(self, name: str | None = None) -> str:
        keys = {"figure": name, "budget": self.budget, "replicas": self.replicas}
        keys |= {"seed": self.seed or None, "data": self.data and "DIR"}
        return " ".join(["sched-jax figures", *(f"{k}={v}" for k, v in keys.items() if v)])
