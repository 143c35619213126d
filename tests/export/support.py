"""What the export's tests share."""

import duckdb

DAY_MS = 86_400_000


def query(folder, columns='partition, "offset", value', order='partition, "offset"'):
    """What a reader gets who knows nothing but the glob."""
    if not any(folder.glob("**/*.parquet")):
        return []
    files = f"read_parquet('{folder}/**/*.parquet', hive_partitioning=true, union_by_name=true)"
    with duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1}) as database:
        return database.sql(f"select {columns} from {files} order by {order}").fetchall()


def rows_of(records):
    return sorted((record.partition, record.offset, record.value) for record in records)
