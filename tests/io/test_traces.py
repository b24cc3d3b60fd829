import bz2
import contextlib
import gzip
import lzma

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sched_jax as sj
from sched_jax.io import text
from sched_jax.io.formats.records import ReadSpec
from sched_jax.io.traces import read_trace
from sched_jax.scenario.inspection import inspect
from sched_jax.scenario.simulator import build

HEADER = "job_id,submit_time,num_gpus,duration\n"
CLEAN = HEADER + "007,0,1,1200.5\nb,90,2,3723\né,86400,4,30\n"
JOBS = [["007", 0, 1, 1200.5], ["b", 90, 2, 3723], ["é", 86400, 4, 30]]


def read(tmp_path, content):
    path = tmp_path / "my jobs.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_trace(path)


def with_times(*times):
    return HEADER + "007,{},1,1200.5\nb,{},2,3723\né,{},4,30\n".format(*times)


FORMS = {
    "clean": CLEAN,
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "xz": lzma.compress(CLEAN.encode()),
    "bz2": bz2.compress(CLEAN.encode("utf-16")),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "dos": CLEAN + "\x1a",
    "no-break spaces": CLEAN.replace(",", ";").replace("1200.5", "1\u00a0200,5").encode("cp1252"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";").replace(".", ","),
    "thousands": CLEAN.replace("1200.5", '"1,200.5"').replace("3723", '"3,723"'),
    "spaces": CLEAN.replace(",", " , "),
    "aligned": CLEAN.replace(",", "   "),
    "headers": CLEAN.replace(HEADER, "Job ID,SubmitTime,Num GPUs,DURATION\n"),
    "title and blanks": 'My "jobs, 2024\n\n' + CLEAN.replace("b,", "# note\n,,,\n\nb,") + "\n\n",
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "totals": CLEAN + "Total,86490,7,4953.5\n",
    "totals without a time": CLEAN + "Sum:,,7,4953.5\n",
    "joined": CLEAN.replace("b,", HEADER + "b,"),
    "unsorted": HEADER + "é,86400,4,30\n007,0,1,1200.5\nb,90,2.0,3723",
    "clock": CLEAN.replace("3723", "0-01:02:03"),
    "epochs": with_times(1_700_000_000, 1_700_000_090, 1_700_086_400),
    "iso": with_times("2024-01-12 10:00:00", "2024-01-12T12:01:30+02:00", "2024-01-13 10:00"),
    "day first": with_times("12.01.2024 10:00", "12.01.2024 10:01:30", "13.01.2024 10:00"),
    "month names": with_times("9 Oct 2024 10:00", '"Oct 9, 2024 10:01:30"', "10-Oct-2024 10:00"),
    "american": with_times("1/12/24 11:59 AM", "1/12/24 12:00:30 PM", "1/13/24 11:59 AM"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, form):
    jobs = read(tmp_path, FORMS[form]).jobs
    assert jobs[["job_id", "submit_time", "num_gpus", "duration"]].to_numpy().tolist() == JOBS


BAD = {
    "the file is empty": "\n",
    "header but no rows": HEADER,
    "line 1: missing column duration": "job_id,submit_time,num_gpus\na,0,1\n",
    "no header line": "a,0,1,5\n",
    "line 3: duration must not be negative, but is '-5'": CLEAN.replace("3723", "-5"),
    "line 3: submit_time must not be negative": CLEAN.replace("90", "-90"),
    "line 3: duration must be a number, but is 'long'": CLEAN.replace("3723", "long"),
    "line 3: duration must be a number, but is 'nan'": CLEAN.replace("3723", "nan"),
    "line 3: duration must be a number, but is empty": CLEAN.replace("3723", ""),
    "line 3: duration must be from": CLEAN.replace("3723", "1e999"),
    "line 3: num_gpus must be a number, but is empty": CLEAN.replace(",2,", ",,"),
    "line 3: 3 values under 4 columns": CLEAN.replace(",3723", ""),
    "line 2: 5 values under 4 columns": CLEAN.replace(".", ","),
    "line 3: broken quoting": CLEAN.replace("b,", '"b,'),
    "line 3: job_id must differ": CLEAN.replace("b,", "007,"),
    "column duration appears twice": CLEAN.replace("duration", "duration,Duration"),
    "line 2: duration .* reads two ways": HEADER + 'a,0,1,"1,200"\n',
    "line 2: submit_time must be written year first": with_times(
        "1/2/2024", "1/2/2024", "1/3/2024"
    ),
    "line 3: submit_time must be a date": with_times("2024-01-01", "soon", "2024-01-02"),
    "times must be in seconds": with_times(0, 1, 1_700_000_000_000),
    "not a spreadsheet's day number": "timestamp,duration,num_gpus\n43017.29,66,1\n",
    "no job is left to replay; its rows are 1 with no GPUs": HEADER + "a,0,0,5\n",
    "line 2: job 'a' has min_gpus 3": HEADER.replace("\n", ",min_gpus\n") + "a,0,2,5,3\n",
    "damaged or cut short": gzip.compress(CLEAN.encode(), mtime=0)[:-9],
    "data is damaged or cut": lzma.compress(CLEAN.encode())[:30] + b"x" * 40,
    "Excel": b"PK\x03\x04...",
    "not a text file": b"\x7fELF\0\0\0",
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_named_with_its_cause(tmp_path, message):
    with pytest.raises(sj.InputError, match=f"my jobs.csv.*{message}"):
        read(tmp_path, BAD[message])


def test_the_content_and_not_the_suffix_tells_the_compression(tmp_path):
    (tmp_path / "jobs.csv.gz").write_text(CLEAN, "utf-8")
    assert len(read_trace(tmp_path / "jobs.csv.gz").jobs) == 3


def test_the_encoding_is_named_and_can_be_set(tmp_path):
    late = HEADER + "".join(f"{job},0,1,5\n" for job in range(25_000)) + "é,1,1,5\n"
    for encoding in ("utf-8", "cp1252"):
        trace = read(tmp_path, late.encode(encoding))
        assert (trace.encoding, trace.jobs["job_id"].iloc[-1]) == (encoding, "é")
    path = read(tmp_path, CLEAN.replace("é", "作业").encode("gbk")).path
    scenario = sj.make_scenario(trace=path, read={"encoding": "GBK"})
    assert scenario.trace.jobs["job_id"].iloc[-1] == "作业"
    assert str(inspect(scenario)).startswith("Trace: sched_jax (gbk), 3 jobs")
    for name, message in [("utf-8", "line 4: is not utf-8 text"), ("klingon", "unknown encoding")]:
        with pytest.raises(sj.InputError, match=message):
            read_trace(path, ReadSpec(encoding=name))


def test_a_terminal_s_colours_are_text(tmp_path):
    (tmp_path / "topo.txt").write_text(coloured := "\t\x1b[4mGPU0\tGPU1\x1b[0m\n")
    assert text.read_text(tmp_path / "topo.txt") == coloured


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("chunk", [1, 2, 3, 99])
def test_lines_do_not_depend_on_where_the_chunks_end(monkeypatch, ending, chunk):
    monkeypatch.setattr(text, "_CHARACTERS_A_CHUNK", chunk)
    lines = ["ab", "", "", "c\x0cd\u2028", "e"]
    for last in ("", ending):
        assert list(text.lines_of(ending.join(lines) + last)) == [f"{line}\n" for line in lines]


def test_inspect_gives_the_load_within_the_span_beside_the_offered_load(trace_file):
    trace = trace_file([("a", 0, 32, 900), ("b", 100, 4, 400)])
    found = inspect(sj.make_scenario(trace=trace))  # on 64 GPUs
    assert [found.facts["trace"][key] for key in ("offered_load", "load_in_span")] == [4.75, 0.5]
    assert "Offered load: 4.75 (0.5 within the span of the submissions)" in str(found)


def test_a_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_BYTES", 2**20)
    with pytest.raises(sj.InputError, match="limit of 1 MiB"):
        read(tmp_path, gzip.compress(b" " * 2**21))


def test_skipped_rows_and_unused_columns_are_reported(trace_file):
    rows = [("a", 0, 1, 5, "x", ""), ("b", 1, 0, 5, "", ""), ("c", 2, 1, 0, "", "")]
    trace = trace_file(rows, HEADER.strip() + ",model,max_gpu")
    assert build(sj.make_scenario(trace=trace))[1].notes == [
        "Skipped rows: 1 with no GPUs, 1 with zero duration.",
        "Ignored columns: max_gpu.",
        "Jobs of models with no profile (x) run like imagenet: 1.",
        "Jobs run for their recorded durations. To let placement slow them, give a scenario, a "
        "bandwidth or physics=full.",
    ]


def test_a_job_larger_than_the_cluster(trace_file):
    with pytest.raises(sj.InputError, match=r"line 3: job 'big' needs 65 GPUs.* has 64"):
        build(sj.make_scenario(trace=trace_file([("a", 0, 1, 5), ("big", 1, 65, 5)])))


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(0, len(CLEAN)), st.text(',;"\n\t#-.:/e09 {', max_size=3))))
def test_a_damaged_file_is_read_or_refused_without_a_traceback(tmp_path_factory, edits):
    content = CLEAN
    for position, replacement in edits[:3]:
        content = content[:position] + replacement + content[position + 1 :]
    with contextlib.suppress(sj.InputError):
        jobs = read(tmp_path_factory.getbasetemp(), content).jobs
        assert (jobs.duration > 0).all() and jobs.submit_time.is_monotonic_increasing


def test_the_philly_table(shared):
    trace = read_trace(shared / "data/philly/philly.csv.gz")
    jobs = trace.jobs
    assert (trace.format, len(jobs), jobs.num_gpus.max()) == ("philly", 82_247, 128)
    assert (jobs.num_gpus * jobs.duration).sum() == 3_521_082_502
    assert jobs.submit_time.max() == 108 * 86_400 + 21 * 3600 + 31 * 60 + 30


def test_a_pollux_workload(shared):
    trace = read_trace(shared / "data/pollux/workloads/workload-6.csv")
    jobs = trace.jobs
    assert (trace.format, len(jobs), jobs.num_gpus.sum()) == ("pollux", 160, 1134)
    assert jobs.submit_time.max() == 28_189 - 53
