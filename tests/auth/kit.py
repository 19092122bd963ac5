"""What the tests of authentication share."""

import ssl
from collections import Counter

import trustme
from aiohttp import web

from tests.support import MODERN
from tests.support.identity import CLIENT_ID, CLIENT_SECRET, Site

CALLBACK = "http://127.0.0.1:7777/callback"
MARKUP = (
    "<img src=x onerror=\"document.title='run'\"></bdi><script>document.title='run'</script>&amp;{{ 7*7 }}"
)


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def client_of(provider, **settings):
    return {"issuer": provider.url, "client_id": CLIENT_ID, "client_secret": CLIENT_SECRET, **settings}


async def attempt(lab, url, token=None, method="tools/call", headers=None):
    """The reply to one request with this token."""
    client = await lab.client(url, MODERN, headers=(bearer(token) if token else {}) | (headers or {}))
    return await client.send(method, {"name": "echo", "arguments": {}} if method == "tools/call" else None)


def everything_seen_by(server):
    return repr((server.ledger.http, [request.message for request in server.ledger.received]))


class DocumentHost(Site):
    """Serves client metadata documents over TLS. A gateway with the environment `trust` accepts it."""

    def __init__(self, folder):
        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.pem")
        self.trust = {"SSL_CERT_FILE": str(folder / "ca.pem")}
        self.ssl_context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert("127.0.0.1", "localhost").configure_cert(self.ssl_context)
        self.pages, self.hits = {}, Counter()

    def publish(self, respond=web.json_response, **fields):
        """Returns the client id. `respond`, plain or async, turns the document into a response."""
        path = f"/{len(self.pages)}/client.json"
        document = {"client_id": self.url + path, "client_name": "Notes", "redirect_uris": [CALLBACK]}
        self.pages[path] = lambda: respond(document | fields)
        return self.url + path

    async def handle(self, request):
        self.hits[self.url + request.path] += 1
        response = self.pages[request.path]()
        return response if isinstance(response, web.Response) else await response
