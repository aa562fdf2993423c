"""SQLAlchemy's ORM, and pandas through SQLAlchemy."""

import sys
from typing import Any, Literal

import pandas
from sqlalchemy import MetaData, Table, create_engine
from sqlalchemy.orm import DeclarativeBase, Session

from orders import BATCH_SIZE, read, timed

engine = create_engine("postgresql+psycopg://")
table = Table("orders", MetaData(), autoload_with=engine)


class Base(DeclarativeBase):
    pass


class Order(Base):
    __table__ = table


def add_all() -> None:
    orders = [Order(**row) for row in read()]
    with timed(), Session(engine) as session, session.begin():
        session.add_all(orders)


def to_sql(method: Literal["multi"] | None) -> None:
    frame = pandas.DataFrame(read())
    types: dict[Any, Any] = {column.name: column.type for column in table.columns}
    with timed():
        frame.to_sql(
            "orders", engine, if_exists="append", index=False, dtype=types, method=method, chunksize=BATCH_SIZE
        )


if sys.argv[1] == "orm":
    add_all()
else:
    to_sql("multi" if sys.argv[1] == "pandas-multi" else None)
