"""The rows that every Python client sends, and its clock. The server is named by libpq's variables."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.rows import dict_row

COLUMNS = ["account_id", "reference", "email", "status", "amount", "tags", "payload", "created_at"]
BATCH_SIZE = 1000

Row = dict[str, Any]


def read(table: str = "incoming") -> list[Row]:
    """As many rows as the last argument says."""
    query = psycopg.sql.SQL("SELECT {} FROM {} LIMIT %s").format(
        psycopg.sql.SQL(", ").join(map(psycopg.sql.Identifier, COLUMNS)), psycopg.sql.Identifier(table)
    )
    with psycopg.connect(row_factory=dict_row) as connection:
        return connection.execute(query, [int(sys.argv[-1])]).fetchall()


@contextmanager
def timed() -> Iterator[None]:
    start = time.perf_counter()
    yield
    print("seconds:", time.perf_counter() - start)
