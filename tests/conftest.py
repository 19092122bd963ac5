import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support import Lab, schema  # noqa: E402


def pytest_report_header():
    return None if schema.DIRECTORY else schema.WHY_SKIPPED


@pytest.fixture
async def lab(tmp_path_factory):
    async with Lab(tmp_path_factory) as lab:
        yield lab


@pytest.fixture(scope="module")
async def module_lab(tmp_path_factory):
    """For a gateway and servers that the tests of a module share."""
    async with Lab(tmp_path_factory) as lab:
        yield lab


@pytest.fixture(autouse=True)
def messages_fit_their_schema():
    yield
    found = schema.violations[:]
    schema.violations.clear()
    assert not found, "\n".join(found[:10])
