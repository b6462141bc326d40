import pytest

from tests.support.accounts import serving_a_team


@pytest.fixture(
    scope="session", params=["sqlite", pytest.param("postgres", marks=pytest.mark.heavy)]
)
def team(request, tmp_path_factory):
    """What the store promises holds in both."""
    url = (
        request.getfixturevalue("postgres").new_database() if request.param == "postgres" else None
    )
    with serving_a_team(tmp_path_factory.mktemp("team"), url) as server:
        yield server
