"""Each format of trace, as published and as people save it."""

import contextlib
import gzip
import io
import json

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sched_jax as sj
from sched_jax.io.formats.records import ReadSpec
from sched_jax.io.traces import read_trace

# Every sample holds these jobs, and one row that is skipped.
JOBS = [[0, 2, 3723], [90, 8, 93784]]
T0, T1 = "2024-01-31 08:00:00", "2024-01-31 08:01:30"
SACCT = f"""JobID|JobName|User|Partition|State|Submit|Elapsed|AllocTRES
12_4|train|ann|gpu|COMPLETED|{T0.replace(" ", "T")}|01:02:03|cpu=8,gres/gpu:v100=2,gres/gpu=2,node=1
12_4.batch|batch|||COMPLETED|{T0.replace(" ", "T")}|01:02:03|cpu=8,gres/gpu=2,node=1
13|t|bo|long|CANCELLED by 7|{T1.replace(" ", "T")}|1-02:03:04|gres/gpu:a100=6,gres/gpu:t4=2,mem=4G
"""
FIELDS = SACCT.split("\n")[0].split("|")


def swf(*fields):
    return " ".join(map(str, [*fields, -1, -1, -1, -1, -1, 1, 7, 1, -1, 1, -1, -1, -1])) + "\n"


def attempt(start, end, gpus):
    return {"start_time": start, "end_time": end, "detail": [{"ip": "m", "gpus": ["g"] * gpus}]}


PHILLY = [
    {"jobid": "a", "submitted_time": T0, "attempts": [attempt(T0, "2024-01-31 09:02:03", 2)]},
    {"jobid": "never", "submitted_time": T0, "attempts": []},
    {
        "jobid": "b",
        "submitted_time": T1,
        "attempts": [
            attempt(T1, "2024-01-31 08:01:34", 8),
            attempt("2024-02-01 00:00:00", "2024-02-02 02:03:00", 8),
            attempt("2024-02-03 00:00:00", None, 8),
        ],
    },
]
SAMPLES = {
    "sacct": SACCT,
    "swf": "; Version: 2.2\n"
    + swf(1, 10, 0, 3723, 2)
    + swf(2, 20, 0, -1, 4)
    + swf(3, 100, 0, 93784, 8),
    "philly_log": json.dumps(PHILLY, indent=1),
    "helios": "job_id,user,vc,gpu_num,state,submit_time,duration\n"
    f"1,u,a,2,FAILED,{T0},3723\n2,u,a,0,FAILED,{T0},5\n3,u,b,8,COMPLETED,{T1},93784\n",
    "acme": "job_id,gpu_num,type,submit_time,duration,gpu_time\n"
    f"1,2,Other,{T0}+08:00,3723,1\n2,0,Other,{T0}+08:00,5,0\n3,8,Other,{T1}+08:00,93784,1\n",
    "tiresias": "job_id,num_gpu,submit_time,duration\n0,2,0,3723\n1,1,5,0\n2,8,90,93784\n",
    "alibaba_2020": "job_id,num_inst,submit_time,num_gpu,duration\n"
    "0,3,0,0.5,3723\n1,1,0,0,5\n2,8,90,1,93784\n",
    "alibaba_2023": "name,num_gpu,gpu_milli,creation_time,deletion_time,scheduled_time\n"
    "a,2,1000,0,3730,7\nb,1,500,3,9,\nc,8,1000,90,93884,100\n",
    "gavel": "A\trun x\t-n\t1\t7446\t0.0\t2\nB\trun x\t-n\t1\t5\t1.0\t1\n"
    "A\trun x\t-n\t1\t93784\t90.0\t8\n",
    "shockwave": "".join(
        f"LM\trun x\tdir\t-n\t0\t7\t{gpus}\tgns\t1\t-1.0\t{seconds}\t{submit}\n"
        for submit, gpus, seconds in [JOBS[0], [5, 1, 0], JOBS[1]]
    ),
    "alibaba_2026": "submit_time,duration,worker_num,gpu_request,job_name\n"
    "0,3723,4,0.5,a\n5,9,3,0,b\n90,93784,2,4,c\n",
}
SPEEDS = {"v100": {"('A', 2)": {"null": 2.0}, "('A', 8)": {"null": 1.0}}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("formats")
    (path / "simulation_throughputs.json").write_text(json.dumps(SPEEDS))
    return path


def read(folder, content, name="my jobs.txt", **keys):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_trace(folder / name, ReadSpec.of(keys))


def jobs_of(trace):
    return trace.jobs[["submit_time", "num_gpus", "duration"]].to_numpy().tolist()


def delimited(text, delimiter, decimal="."):
    """As a spreadsheet would save it."""
    own = next(mark for mark in "|\t, " if mark in text.splitlines()[-1])
    table = pd.read_csv(io.StringIO(text), sep=own, header=None, dtype=str, comment=";")
    table = table.replace(r"^(\d+)\.(\d+)$", rf"\1{decimal}\2", regex=True)
    return table.to_csv(sep=delimiter, header=False, index=False)


def reversed_rows(text):
    first, *rest = text.splitlines(keepends=True)
    return first + "".join(reversed(rest))


ENCODINGS = {
    "clean": lambda text: text,
    "gzip": lambda text: gzip.compress(text.encode(), mtime=0),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16 and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n"),
}
TABLES = {
    "semicolons": lambda text: delimited(text, ";", ","),
    "tabs": lambda text: delimited(text, "\t"),
    "commas": lambda text: delimited(text, ","),
    "title and comments": lambda text: (
        "Jobs of last winter\n" + text.replace("\n", "\n# note\n", 1)
    ),
    "unsorted": reversed_rows,
    "headers": lambda text: text.replace("job_id", "Job ID").replace("JobID", "JOBID"),
}


@pytest.mark.parametrize("format", SAMPLES)
@pytest.mark.parametrize("form", ENCODINGS | TABLES)
def test_each_format_reads_alike_however_it_was_saved(folder, format, form):
    change = ENCODINGS.get(form) or (TABLES[form] if format != "philly_log" else str)
    trace = read(folder, change(SAMPLES[format]))
    assert (trace.format, jobs_of(trace), sum(trace.skipped.values())) == (format, JOBS, 1)


def fixed_width(widths):
    rows = [line.split("|") for line in SACCT.splitlines()]
    rows.insert(1, ["-" * width for width in widths])

    def cell(text, width):
        return (text if len(text) <= width else text[: width - 1] + "+").rjust(width)

    return "".join(" ".join(map(cell, row, widths)) + " \n" for row in rows)


SACCT_FORMS = {
    "trailing delimiter": (SACCT.replace("\n", "|\n"), {}),
    "two characters": (SACCT.replace("|", "|#"), {}),
    "quoted": ("".join(f'"{line}"\n'.replace("|", '"|"') for line in SACCT.splitlines()), {}),
    "raw commas": (SACCT.replace("|", ","), {}),
    "fixed width": (fixed_width([12, 8, 6, 9, 10, 19, 10, 60]), {}),
    "the delimiter in a name": (SACCT.replace("train", "a|b|c"), {}),
    "a record over two lines": (SACCT.replace("train", "tr\nain"), {}),
    "old GRES": (
        SACCT.replace("TRES", "GRES").replace("gres/gpu:a100=6,gres/gpu:t4=2,mem=4G", "gpu:8"),
        {},
    ),
    "no header": (SACCT.split("\n", 1)[1].replace("|", "☃"), {"fields": FIELDS}),
    "further fields": (
        SACCT.split("\n", 1)[1].replace("\n", "|x|\n"),
        {"fields": ",".join(FIELDS)},
    ),
}


@pytest.mark.parametrize("form", SACCT_FORMS)
def test_the_forms_of_sacct(folder, form):
    content, keys = SACCT_FORMS[form]
    trace = read(folder, content, **keys)
    assert jobs_of(trace) == JOBS and trace.jobs["job_id"].tolist() == ["12_4", "13"]
    assert trace.labels["state"] == {"COMPLETED": 1, "CANCELLED": 1}


def test_a_requeued_job_keeps_its_attempts_and_a_repeated_one_is_counted(folder):
    last = SACCT.splitlines(keepends=True)[-1]
    trace = read(folder, SACCT + last + last.replace("08:01", "09:01"))
    assert trace.jobs["job_id"].tolist() == ["12_4", "13", "13#2"]
    assert trace.skipped["a job that is listed again"] == 1


def test_any_table_through_a_mapping_and_as_parquet(folder):
    table = pd.DataFrame({"Queued At": pd.to_datetime([T0, T1], utc=True), "Cards": [1.5, 8]})
    table["Ran"] = pd.to_timedelta([3723, 93784], "s")
    columns = {"submit_time": "queued at", "num_gpus": "Cards", "duration": "Ran"}
    trace = read(folder, table.to_parquet(), columns=columns)
    assert jobs_of(trace) == JOBS and "rounded up" in trace.remarks[0]
    in_ms = "t;n;from;to\n0;2;5000;3728000\n90000;8;90000;93874000\n"
    columns = {"submit_time": "t", "num_gpus": "n", "start_time": "from", "end_time": "to"}
    assert jobs_of(read(folder, in_ms, columns=columns, time_unit="ms")) == JOBS
    bare = "a,0,2,1:02:03\nb,90,8,1-02:03:04\n"
    assert (
        jobs_of(read(folder, bare, fields=["job_id", "submit_time", "num_gpus", "duration"]))
        == JOBS
    )


def test_alibaba_s_own_tables_are_joined(folder):
    tasks = (
        "a,ps,1.0,Terminated,5.0,50.0,600,2,,\na,worker,4.0,Terminated,7.0,3728.0,600,2,50.0,T4\n"
    )
    (folder / "pai_task_table.csv").write_text(
        tasks + "b,w,8.0,Failed,100.0,93884.0,1,2,100.0,T4\n"
    )
    jobs = "a,i,u,Terminated,0.0,9.0\nb,j,u,Failed,90.0,\nc,k,u,Waiting,95.0,\n"
    assert jobs_of(read(folder, jobs, "pai_job_table.csv")) == JOBS
    assert jobs_of(read_trace(folder / "pai_task_table.csv")) == JOBS
    with pytest.raises(sj.InputError, match="line 1: is not a row like those below"):
        read(folder, jobs.replace("Terminated", "Ended"), "pai_job_table.csv")


@pytest.mark.parametrize(
    ("keys", "kept"),
    [
        ({"start": 1}, "13"),
        ({"end": "2024-01-31 08:01"}, "12_4"),
        ({"start": "00:01:00", "end": "2024-02-01"}, "13"),
        ({"vc": "GPU"}, "12_4"),
        ({"state": ["cancelled"]}, "13"),
        ({"max_gpus": 4}, "12_4"),
    ],
)
def test_selecting_counts_what_it_leaves(folder, keys, kept):
    trace = read(folder, SACCT, **keys)
    assert trace.jobs["job_id"].tolist() == [kept] and sum(trace.skipped.values()) == 2


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        (SACCT.split("\n", 1)[1], {}, "name its fields"),
        (SACCT.replace("Submit", "Start"), {}, "without the field submit"),
        (fixed_width([12, 8, 6, 9, 10, 19, 10, 10]), {}, "line 3: alloctres must be a whole list"),
        (SACCT.replace("|gpu|COMPLETED|", "|"), {}, "line 2: the record does not have 8 fields"),
        (
            SACCT.replace("2024-01-31T08:00:00", "45322.33").replace(
                "2024-01-31T08:01:30", "45322.34"
            ),
            {},
            "day number",
        ),
        (SACCT, {"vc": "gpus"}, "did you mean 'gpu'"),
        (SACCT, {"start": "01/02/2024"}, "a date such as"),
        (SACCT, {"start": 1e6}, "no job is left"),
        (SACCT, {"time_unit": "ms"}, "is in seconds"),
        (SAMPLES["tiresias"], {"start": "2024-01-01"}, "has no dates"),
        (SAMPLES["tiresias"], {"state": "FAILED"}, "has no state"),
        (SAMPLES["helios"].replace("2024-01-31", "01/02/2024"), {}, "year first"),
        (SAMPLES["swf"].replace(" 3723", ""), {}, "line 2: is not a row like those below"),
        (SAMPLES["philly_log"][:-1], {}, "broken JSON"),
        ('{"a": 1}', {}, "not a job of Philly's log"),
        ("duration\n5\n", {}, "A trace needs a submit time"),
        (b"PAR1 cut short", {}, "a damaged Parquet file"),
        ("a,b\n1,2\n", {"columns": {"gpus": "a"}}, "did you mean 'num_gpus'"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_what_cannot_be_replayed_says_why(folder, content, keys, message):
    with pytest.raises(sj.InputError, match=message):
        read(folder, content, **keys)


@pytest.mark.parametrize("format", SAMPLES)
@settings(max_examples=20)
@given(st.lists(st.tuples(st.floats(0, 1), st.text(',;|"\t-.:=e09 {', max_size=2)), max_size=2))
def test_damage_is_refused_or_every_row_is_accounted_for(folder, format, edits):
    content = SAMPLES[format]
    for share, replacement in edits:
        at = int(share * (len(content) - 1))
        if "\n" not in content[max(at - 1, 0) : at + 1] and at:  # those could make a row a comment
            content = content[:at] + replacement + content[at + 1 :]
    with contextlib.suppress(sj.InputError):
        trace = read(folder, content)
        assert len(trace.jobs) + sum(trace.skipped.values()) == 3


def test_a_first_row_that_lost_two_delimiters_is_not_taken_for_a_title(folder):
    with pytest.raises(sj.InputError, match="line 1: is not a row like those below it"):
        read(folder, SAMPLES["gavel"].replace("1\t7446\t0.0", "174460.0"))


XDMOD = (
    "JobID,JobIDRaw,Cluster,Partition,QOS,Account,Group,GID,User,UID,Submit,Eligible,Start,End,Elapsed,"
    "ExitCode,State,NNodes,NCPUS,ReqCPUS,ReqMem,ReqTRES,AllocTRES,Timelimit,NodeList,JobName"
)
GRONINGEN = (
    "JobID,JobName,User,Partition,NodeList,NNodes,NCPUs,NTasks,State,Submit,Start,End,Timelimit,"
    "Elapsed,TotalCPU,CPUTime,UserCPU,SystemCPU,ReqMem,MaxRSS,MaxVMSize,ReqTRES,AllocTRES"
)
# Rows, usable jobs and GPU-seconds, as the data's READMEs give them.
PUBLISHED = {
    "acme/trace_kalos_example_rows.csv": (2, 2, 6400 - 64 * (10 + 12)),  # less the two waits
    "acme/trace_seren_example_rows.csv": (2, 2, 22480),
    "alibaba_gpu_2023/openb_pod_list_default.csv": (8152, 6203, 214603958),
    "alibaba_gpu_2023/openb_pod_list_gpuspec33.csv": (8152, 6203, 214603958),
    "alibaba_pai_2020/pai_job_no_estimate_example_rows.csv": (3, 2, 47328),
    "gavel/msr/0e4a51.trace": (1181, 984, 316906572),
    "gavel/msr/23dbec.trace": (9, 8, 125668),
    "gavel/msr/ed69ec.trace": (951, 951, 108837533),
    "gavel/physical_cluster/artifact_evaluation.trace": (15, 15, 21422),
    "gavel/physical_cluster/max_min_fairness.trace": (96, 96, 1413455),
    "helios/cluster_log_example_rows.csv": (3, 3, 713077),
    "helios/helios_venus_2vc_sept.csv": (1867, 1867, 425944113),
    "philly/cluster_job_log_example_entry.json": (1, 1, 8 * (74 + 193182)),
    "shockwave_physical/jobs120.trace": (120, 120, 711371),
    "slurm_sacct/groningen_sacct.txt": (242, 9, 793454, GRONINGEN),
    "slurm_sacct/meta_one_multiline.txt": (4, 2, 103664640),
    "slurm_sacct/xdmod_phillips.log.gz": (4285, 2, 1824886, XDMOD),
    "swf/NASA-iPSC-1993-3.1-cln.swf.gz": (18239, 18066, 474238015),
    "swf/hpc2n.swf": (3170, 3145, 503655194),
    "tiresias/60_job.csv": (60, 60, 26624),
    "tiresias/chronus_trace_job_Philly_MIX1.csv.gz": (30940, 30756, 60 * 22279688),  # minutes
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_totals(shared, name):
    rows, usable, gpu_seconds, *fields = PUBLISHED[name]
    trace = read_trace(shared / "data" / name, ReadSpec.of({"fields": fields}))
    assert (len(trace.jobs) + sum(trace.skipped.values()), len(trace.jobs)) == (rows, usable)
    assert round((trace.jobs["num_gpus"] * trace.jobs["duration"]).sum()) == gpu_seconds


@pytest.mark.parametrize(
    ("folder_name", "pattern"), [("sia", "workloads/*/*.csv"), ("pollux", "workloads/*.csv")]
)
def test_published_workloads(shared, folder_name, pattern):
    data = shared / "data" / folder_name
    table, paths = (data / "README.md").read_text(), sorted(data.glob(pattern))
    for path in paths:
        jobs = read_trace(path).jobs
        assert f"| {path.relative_to(data)} | {len(jobs)} | {jobs['num_gpus'].sum()} |" in table
    assert len(paths) >= 7
