"""The ledger counts the seconds that are transcribed and the characters that are spoken."""

from alembic import op
from sqlalchemy import BigInteger, Column

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    for table in ("requests", "daily"):
        for name in ("audio_seconds", "characters"):
            op.add_column(table, Column(name, BigInteger, nullable=False, server_default="0"))
