import pytest

from tests.support import eventually


@pytest.fixture
def reported():
    """Waits until a gateway's report satisfies a condition, and returns the report."""

    async def reported(gateway, condition=lambda report: True):
        async def current():
            async with gateway.http.get(gateway.admin_url + "/report") as response:
                report = await response.json()
            report["revisions"] = {use["revision"]: use for use in report["revisions"]}
            report["features"] = {use["feature"]: use for use in report["features"]}
            report["backends"] = {state["name"]: state for state in report["backends"]}
            return condition(report) and report

        return await eventually(current, "the report shows it")

    return reported
