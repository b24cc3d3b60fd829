"""Reads a Parquet file as a data frame."""

from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import InputError
from ..workload.jobs import MAX_JOBS
from .frames import with_index_as_columns
from .text import MAX_BYTES


def is_parquet(path: Path) -> bool:
    if not path.is_file():  # a pipe cannot be read twice
        return False
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def read_parquet(path: Path) -> pd.DataFrame:
    """Reads the columns that are not nested, and numbers the rows from 1."""
    try:
        file = pq.ParquetFile(path)
        about = file.metadata
        size = sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups))
        if about.num_rows > MAX_JOBS or size > MAX_BYTES:
            raise InputError(
                f"{path}: past the limit of {MAX_JOBS:,} rows or {MAX_BYTES // 2**20} MiB"
            )
        flat = [field.name for field in file.schema_arrow if not pa.types.is_nested(field.type)]
        frame = file.read(flat).to_pandas(integer_object_nulls=True)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path}: a damaged Parquet file ({error})") from error
    return with_index_as_columns(frame).set_axis(pd.RangeIndex(1, len(frame) + 1))
