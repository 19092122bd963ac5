"""The specification's registry of deprecated features, and the dates that its lifecycle policy gives them."""

from dataclasses import dataclass
from datetime import date

from gateway.protocol import names
from gateway.protocol.revisions import REVISIONS


@dataclass(frozen=True, slots=True)
class Feature:
    name: str
    title: str
    deprecated_in: str
    earliest_removal: date
    """The first revision released on or after this day may drop the feature."""
    instead: str


_TWELVE_MONTHS_ON = date(2027, 7, 28)
# Three months after the policy became final, which it was by the release of 2026-07-28.
_THREE_MONTHS_ON = date(2026, 10, 28)

HTTP_SSE = Feature("http+sse", "HTTP+SSE", "2025-03-26", _THREE_MONTHS_ON, "use Streamable HTTP")
ROOTS = Feature(
    "roots",
    "Roots",
    "2026-07-28",
    _TWELVE_MONTHS_ON,
    "pass paths as tool arguments or in the server's settings",
)
SAMPLING = Feature(
    "sampling", "Sampling", "2026-07-28", _TWELVE_MONTHS_ON, "call the model's API from the server"
)
LOGGING = Feature("logging", "Logging", "2026-07-28", _TWELVE_MONTHS_ON, "log to stderr or OpenTelemetry")
DCR = Feature(
    "dcr", "Dynamic Client Registration", "2026-07-28", _TWELVE_MONTHS_ON, "use a Client ID Metadata Document"
)

FEATURES = {feature.name: feature for feature in (HTTP_SSE, ROOTS, SAMPLING, LOGGING, DCR)}

USED_BY = {names.LIST_ROOTS: ROOTS, names.SAMPLE: SAMPLING, names.LOG: LOGGING}
"""The feature that a server uses by sending this method to a client."""

SUPERSEDED_ON = {
    older: date.fromisoformat(newer) for newer, older in zip(REVISIONS, list(REVISIONS)[1:], strict=False)
}
"""The day on which each revision stopped being current. The policy sets no end to a revision's life."""
