import pytest

from tests.web.records import Records


@pytest.fixture
def records(server):
    made = Records(server.url)
    yield made
    made.close()


@pytest.fixture
def visit(server):
    """Makes a test client for an application with the given options."""
    pytest.importorskip("flask")
    from jobguard.web import create_app

    return lambda **options: create_app(server.url, **options).test_client()
