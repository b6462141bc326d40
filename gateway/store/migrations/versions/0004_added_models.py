"""Models, copies and adapters that are added while serving."""

from alembic import op
from sqlalchemy import JSON, Column, Text

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "additions",
        Column("name", Text, primary_key=True),
        Column("id", Text, nullable=False),
        Column("kind", Text, nullable=False),
        Column("base", Text),
        Column("settings", JSON, nullable=False),
    )
