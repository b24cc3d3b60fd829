"""The scheduling settings in `slurm.conf`: knobs of `slurm`, rules of the site, and the rest."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...cluster.rules import PartitionRules, SiteRules
from ...errors import InputError
from .slurm import Statement, expand_hosts, seconds_in
from .slurm_partitions import with_defaults

_WEIGHTS = {
    "priorityweightage": "weight_age",
    "priorityweightjobsize": "weight_job_size",
    "priorityweightfairshare": "weight_fairshare",
    "priorityweightqos": "weight_qos",
    "priorityweightpartition": "weight_partition",
    "fairsharedampeningfactor": "dampening",
}
_TIMES = {"prioritymaxage": "max_age", "prioritydecayhalflife": "decay_half_life"}
_TIMES |= {"prioritycalcperiod": "calc_period"}
# The options of SchedulerParameters that are knobs of the same name, and the unit of each.
_OPTIONS: dict[str, float] = {"bf_window": 60.0, "bf_interval": 1.0, "bf_resolution": 1.0}
_OPTIONS |= {
    f"bf_max_job_{of}": 1 for of in ("test", "start", "user", "part", "assoc", "user_part")
}
_OPTION = re.compile(f"({'|'.join(_OPTIONS)})=([0-9]{{1,6}})|bf_interval=-1")
_CLASSIC_FLAGS = {"no_fair_tree", "depth_oblivious"}
_FOR_EVER = 1e12
# By the start of their names, so that the keys of later releases are caught too.
_SCHEDULING = re.compile(
    "priority|preempt|fairshare|scheduler|select|topology|def(cpu|mem)|max(mem|jobcount)|license"
    "|accountingstorageenforce|enforcepartlimits|overtimelimit|resvoverrun|completewait"
    "|jobsubmitplugins|clifilterplugins|mcsplugin|suspendtime$|burstbuffertype|federation|jobrequeue"
)
_MODELLED = re.compile(
    "prioritytype=.*(basic|multifactor)|priorityfavorsmall=.*|schedulertype=.*(builtin|backfill)"
    "|selecttype=.*(cons_t?res|linear)|topologyplugin=.*block|preempttype=.*(qos|partition_prio)"
    "|preemptmode=requeue|priorityflags=(no_)?fair_tree|jobrequeue=1|(oversubscribe|shared)=exclusive"
    "|accountingstorageenforce=((associations|qos|wckeys),?)+"
)
# A partition's other keys all bear on which job runs when.
_MODELLED_OF_PARTITIONS = {"partitionname", "nodes", "default", "maxtime", "defaulttime", "hidden"}
_MODELLED_OF_PARTITIONS |= {"prioritytier", "priorityjobfactor", "priority"}
_WITHOUT_EFFECT = re.compile(
    "(?!jobrequeue).*=(0*|no|off|false|(.*/)?none)|state=up|allo.*=all"
    "|(max.*|suspendtime)=(unlimited|infinite|-1)|topologyplugin=.*(flat|default)"
)


def slurm_knobs(lines: Sequence[Statement]) -> dict[str, Any]:
    """Reads the knobs of the policy `slurm`."""
    given = _cluster_wide(lines)
    knobs: dict[str, Any] = {}
    if "builtin" in given.get("schedulertype", ""):
        knobs["backfill"] = False
    for option in map(_OPTION.fullmatch, given.get("schedulerparameters", "").split(",")):
        if option and option[1]:
            knobs[option[1]] = _OPTIONS[option[1]] * int(option[2])
        elif option:
            knobs["backfill"] = False
    if "basic" in given.get("prioritytype", ""):
        return knobs
    if given.get("priorityfavorsmall") in ("yes", "true", "1"):
        knobs["favor_small"] = True
    if re.search("limits|safe|all", given.get("accountingstorageenforce", "")):
        knobs["enforce_limits"] = True
    if _CLASSIC_FLAGS & {*given.get("priorityflags", "").split(",")}:
        knobs["fair_tree"] = False
    for key, value in given.items():
        if (number := _knob_value(key, value)) is not None:
            knobs[(_WEIGHTS | _TIMES)[key]] = number
    return knobs


def site_rules(lines: Sequence[Statement]) -> SiteRules:
    """Reads how partitions and nodes rank, and who may preempt."""
    given = _cluster_wide(lines)
    mode, plugin = given.get("preemptmode", "off"), given.get("preempttype", "")
    partitions = {}
    for where, pairs in with_defaults(lines, "partitionname"):
        both = _rank(pairs, "priority", 1, where)
        partitions[pairs["partitionname"]] = PartitionRules(
            _rank(pairs, "prioritytier", both, where),
            _rank(pairs, "priorityjobfactor", both, where),
            pairs.get("preemptmode", mode).lower() != "off",
        )
    weights = {
        node: weight
        for where, pairs in with_defaults(lines, "nodename")
        if (weight := _rank(pairs, "weight", 1, where)) != 1
        for node in expand_hosts(pairs["nodename"], where)
    }
    by_qos = "qos" * (plugin.endswith("qos") and mode != "off")
    return SiteRules(
        partitions=partitions,
        preempt_by="partition" if plugin.endswith("partition_prio") else by_qos,
        node_weights=weights,
        wants_blocks=given.get("topologyplugin", "").endswith("block"),
    )


def _rank(pairs: Mapping[str, str], key: str, default: int, where: str) -> int:
    if not re.fullmatch("[0-9]{1,10}", text := pairs.get(key, str(default))):
        raise InputError(f"{where}: {key} must be a whole number, but is {text[:40]!r}")
    return int(text)


def left_out(lines: Sequence[Statement]) -> list[str]:
    """Names the settings that bear on the schedule but are not modelled."""
    is_fifo = "basic" in _cluster_wide(lines).get("prioritytype", "")
    names: dict[str, str] = {}
    for kind, name, value in _settings(lines):
        key = name.lower()
        if kind == "partitionname":
            matters = key not in _MODELLED_OF_PARTITIONS
        else:
            matters = bool(_SCHEDULING.match(key)) and not (is_fifo and key.startswith("priority"))
        is_off = _WITHOUT_EFFECT.fullmatch(f"{key}={value}")
        if not matters or is_off or _knob_value(key, value) is not None:
            continue
        if key == "schedulerparameters":
            options = (each for each in value.split(",") if each and not _OPTION.fullmatch(each))
            names |= {option: option for option in (each.partition("=")[0] for each in options)}
        elif key in ("priorityflags", "preemptmode"):
            flags = (each for each in value.split(",") if not _MODELLED.fullmatch(f"{key}={each}"))
            names |= {flag: f"{name}={flag.upper()}" for flag in flags}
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
        return seconds or (60.0 if key == "prioritycalcperiod" else _FOR_EVER)  # 0 is no decay
    return None
