"""Writes a topic's committed records to Parquet files, exactly once. It is a client of the broker.

Records gather in memory until they are *cut*. A cut is a range of offsets in each partition, and
has one file for each date in it. So which file a record belongs in follows from the cut alone.
The `ledger` names a cut before any of its files is written, and whoever finds it unfinished reads
those ranges again and creates the files that are missing. Nothing is ever undone, so a late write
by an exporter that was thought dead can only be of a file that belongs there.

Only the command line imports this package, and late: it loads pyarrow and numba.
"""
