"""One page of a table whose ids sort by age."""

from typing import Any

from sqlalchemy import Select

from schemas.common import PageQuery


def paged(query: Select[Any], page: PageQuery) -> Select[Any]:
    """With one row more than the page holds, if there is one."""
    id_, rises = query.selected_columns.id, page.order == "asc"
    if page.after:
        query = query.where(id_ > page.after if rises else id_ < page.after)
    return query.order_by(id_ if rises else id_.desc()).limit(page.limit + 1)
