"""COPY and executemany, with psycopg and with asyncpg."""

import asyncio
import json
import sys

import asyncpg
import psycopg

from orders import COLUMNS, read, timed

TARGET = f"orders ({', '.join(COLUMNS)})"
records = [tuple({**row, "payload": json.dumps(row["payload"])}.values()) for row in read()]


def with_psycopg(is_copy: bool) -> None:
    with timed(), psycopg.connect() as connection, connection.cursor() as cursor:
        if is_copy:
            with cursor.copy(f"COPY {TARGET} FROM STDIN") as copy:
                for record in records:
                    copy.write_row(record)
        else:
            cursor.executemany(f"INSERT INTO {TARGET} VALUES (%s, %s, %s, %s, %s, %s, %s, %s)", records)


async def with_asyncpg(is_copy: bool) -> None:
    with timed():
        connection = await asyncpg.connect()
        if is_copy:
            await connection.copy_records_to_table("orders", records=records, columns=COLUMNS)
        else:
            await connection.executemany(f"INSERT INTO {TARGET} VALUES ($1, $2, $3, $4, $5, $6, $7, $8)", records)
        await connection.close()


if sys.argv[1] == "psycopg":
    with_psycopg(sys.argv[2] == "copy")
else:
    asyncio.run(with_asyncpg(sys.argv[2] == "copy"))
