"""The options that several commands take."""

from collections.abc import Iterable

import click

import tailrace
from tailrace._wire import DEFAULT_URL

_FIRST_CONTACT_SECONDS = 3.0

url = click.option(
    "--url",
    envvar="TAILRACE_URL",
    default=DEFAULT_URL,
    show_default=True,
    show_envvar=True,
    help="The broker.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
record_format = click.option(
    "--format",
    "form",
    type=click.Choice(["text", "json"], case_sensitive=False),
    default="text",
    help="text: a line is a value. json: a line is an object with the whole record.",
)


def _split(_: object, __: object, assignments: Iterable[str]) -> list[tuple[str, str]]:
    pairs = []
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise click.BadParameter(f"{assignment!r} is not KEY=VALUE")
        pairs.append((key, value))
    return pairs


settings = click.option(
    "--set",
    "settings",
    metavar="KEY=VALUE",
    multiple=True,
    callback=_split,
    help="A setting. May be repeated.",
)


def connect(address: str) -> tailrace.Admin:
    """Return a patient client, but fail within seconds if there is no broker at all."""
    with tailrace.Admin(address, timeout=_FIRST_CONTACT_SECONDS) as probe:
        probe._driver.run(probe._core.ping())
    return click.get_current_context().with_resource(tailrace.Admin(address))
