"""The scheduling settings in `slurm.conf`: those that are knobs of `slurm`, and those left out."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from .slurm import Statement, seconds_in

_WEIGHTS = {
    "priorityweightage": "weight_age",
    "priorityweightjobsize": "weight_job_size",
    "priorityweightfairshare": "weight_fairshare",
    "priorityweightqos": "weight_qos",
}
_TIMES = {"prioritymaxage": "max_age", "prioritydecayhalflife": "decay_half_life"}
_FOR_EVER = 1e12
# By the start of their names, so that the keys of later releases are caught too.
_SCHEDULING = re.compile(
    "priority|preempt|fairshare|scheduler|select|topology|def(cpu|mem)|max(mem|jobcount)|license"
    "|accountingstorageenforce|enforcepartlimits|overtimelimit|resvoverrun|completewait"
    "|jobsubmitplugins|clifilterplugins|mcsplugin|suspendtime$|burstbuffertype|federation"
)
_MODELLED = re.compile(
    "prioritytype=.*(basic|multifactor)|priorityfavorsmall=.*|schedulertype=.*(builtin|backfill)"
    "|selecttype=.*cons_t?res|bf_window=[0-9]{1,6}"
)
# A partition's other keys all bear on which job runs when.
_MODELLED_OF_PARTITIONS = {"partitionname", "nodes", "default", "maxtime", "defaulttime", "hidden"}
_RANKS = "prioritytier|priorityjobfactor|priority|weight"  # whose default is 1
_WITHOUT_EFFECT = re.compile(
    f"({_RANKS})=1|(?!({_RANKS})=).*=(0*|no|off|false|(.*/)?none)|state=up|allo.*=all"
    "|(max.*|suspendtime)=(unlimited|infinite|-1)|topologyplugin=.*(flat|default)"
)


def slurm_knobs(lines: Sequence[Statement]) -> dict[str, Any]:
    """Reads the knobs of the policy `slurm`."""
    given = _cluster_wide(lines)
    knobs: dict[str, Any] = {}
    if "builtin" in given.get("schedulertype", ""):
        knobs["backfill"] = False
    if window := re.search(r"bf_window=([0-9]{1,6})\b", given.get("schedulerparameters", "")):
        knobs["bf_window"] = 60.0 * int(window[1])
    if "basic" in given.get("prioritytype", ""):
        return knobs
    if given.get("priorityfavorsmall") in ("yes", "true", "1"):
        knobs["favor_small"] = True
    for key, value in given.items():
        if (number := _knob_value(key, value)) is not None:
            knobs[(_WEIGHTS | _TIMES)[key]] = number
    return knobs


def left_out(lines: Sequence[Statement]) -> list[str]:
    """Names the settings that bear on the schedule but are not modelled."""
    is_fifo = "basic" in _cluster_wide(lines).get("prioritytype", "")
    names: dict[str, str] = {}
    for kind, name, value in _settings(lines):
        key = name.lower()
        if kind == "partitionname":
            matters = key not in _MODELLED_OF_PARTITIONS
        elif kind == "nodename":
            matters = key == "weight"
        else:
            matters = bool(_SCHEDULING.match(key)) and not (is_fifo and key.startswith("priority"))
        is_off = _WITHOUT_EFFECT.fullmatch(f"{key}={value}")
        if not matters or is_off or _knob_value(key, value) is not None:
            continue
        if key == "schedulerparameters":
            options = (each for each in value.split(",") if each and not _MODELLED.fullmatch(each))
            names |= {option: option for option in (each.partition("=")[0] for each in options)}
        elif not _MODELLED.fullmatch(f"{key}={value}"):
            names.setdefault(key, name)
    return list(names.values())


def _settings(lines: Sequence[Statement]) -> Iterator[tuple[str, str, str]]:
    """Yields the first key of each setting's line, its own key, and its value in lower case."""
    for _, words in lines:
        for name, _, value in (word.replace('"', "").partition("=") for word in words):
            yield words[0].partition("=")[0].lower(), name, value.lower()


def _cluster_wide(lines: Sequence[Statement]) -> dict[str, str]:
    return {
        name.lower(): value
        for kind, name, value in _settings(lines)
        if kind not in ("nodename", "partitionname")
    }


def _knob_value(key: str, value: str) -> float | None:
    if key in _WEIGHTS and re.fullmatch("[0-9]{1,10}", value) and int(value) < 2**32:
        return float(value)
    if key in _TIMES and (seconds := seconds_in(value)) is not None:
        return seconds or _FOR_EVER  # Slurm's 0 means no decay
    return None
