"""`eragate report`: who still needs the old protocol, and what a cut-off would break."""

import asyncio

import click

from gateway.protocol.deprecations import FEATURES
from gateway.protocol.revisions import LEGACY


class NoVerdict(click.ClickException):
    exit_code = 2


@click.command()
@click.option("--admin-host", default="127.0.0.1", show_default=True, help="Where the gateway runs.")
@click.option("--admin-port", default=9464, show_default=True, type=click.IntRange(1, 65535), metavar="PORT")
@click.option(
    "--days",
    default=30,
    show_default=True,
    type=click.IntRange(0, 90),
    help="How many whole days (UTC) to count before today.",
)
@click.option(
    "--cut-off",
    "cut_offs",
    multiple=True,
    type=click.Choice(["legacy", *LEGACY, *FEATURES]),
    metavar="WHAT",
    help="Say what would break without a revision and all older ones, without every legacy revision "
    f"('legacy'), or without a feature ({', '.join(FEATURES)}). May be repeated.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def report(admin_host: str, admin_port: int, days: int, cut_offs: tuple[str, ...], as_json: bool) -> None:
    """Show who uses each revision and deprecated feature.

    Exits with 1 if a cut-off would break something, and with 2 if there is no way to tell.
    """
    import msgspec

    from gateway.admin import cutoff, text
    from gateway.admin.report import Report

    try:
        found = msgspec.json.decode(asyncio.run(_fetch(admin_host, admin_port, days)), type=Report)
    except msgspec.DecodeError:
        raise NoVerdict(
            f"What answers on port {admin_port} is not the admin port of this eragate release."
        ) from None
    if found.problem:
        raise NoVerdict(found.problem)
    broken = cutoff.breakages(found, cut_offs)
    if as_json:
        verdict = {"cut_off": cut_offs, "breaks": broken} if cut_offs else {}
        click.echo(msgspec.json.format(msgspec.json.encode(msgspec.structs.asdict(found) | verdict)))
    else:
        click.echo(text.render(found))
        if cut_offs and (broken or found.requests):
            click.echo(text.verdict(cut_offs, broken))
    if broken:
        raise SystemExit(1)
    if cut_offs and not found.requests:
        raise NoVerdict("No request is on record for these days, so nothing shows that the cut-off is safe.")


async def _fetch(host: str, port: int, days: int) -> bytes:
    import aiohttp
    from yarl import URL

    try:
        url = URL.build(scheme="http", host=host, port=port, path="/report", query={"days": days})
        async with aiohttp.request("GET", url, timeout=aiohttp.ClientTimeout(30)) as response:
            return await response.read()
    except (aiohttp.ClientError, TimeoutError, ValueError):
        raise NoVerdict(
            f"No gateway answers at {host}:{port}. Check --admin-host and --admin-port."
        ) from None
