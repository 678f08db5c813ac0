"""The outbox's table."""

from sqlalchemy import Column, Double, Index, Integer, LargeBinary, MetaData, String, Table

from tiered.contrib._sql.outbox import TABLE


def outbox_table(metadata: MetaData) -> Table:
    """Define the outbox in the metadata, where `create_all` and Alembic find it."""
    name = f"{metadata.schema}.{TABLE}" if metadata.schema else TABLE
    if name in metadata.tables:
        return metadata.tables[name]
    return Table(
        TABLE,
        metadata,
        Column("id", String(32), primary_key=True),
        Column("version", Integer, nullable=False),
        Column("prefix", String(255), nullable=False),
        Column("payload", LargeBinary(2**24 - 1), nullable=False),
        Column("created", Double, nullable=False),
        Column("epoch", String(16), nullable=False),
        Column("sent", Double, nullable=False),
        Index(f"{TABLE}_stamp", "prefix", "epoch", "sent"),
    )
