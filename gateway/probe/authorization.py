"""How a server wants its callers to sign in, from its challenge and the metadata that it points to."""

import dataclasses

from gateway.auth import oauth
from gateway.auth.outbound import flow
from gateway.probe import visits
from gateway.probe.findings import Auth
from gateway.probe.visits import Sighting, WatchedEndpoint
from gateway.protocol import revisions


async def describe_auth(endpoint: WatchedEndpoint) -> Auth:
    refusal = _refusal(endpoint)
    if refusal is None and endpoint.seen and endpoint.server.settings.headers:
        refusal = await _refusal_without_headers(endpoint)
    if refusal is None:
        return Auth()
    header, url = refusal.headers.get("WWW-Authenticate", ""), str(endpoint.url)
    auth, challenge = (
        Auth(required=True, scheme=header.partition(" ")[0] or None),
        oauth.bearer_challenge(header),
    )
    try:
        resource = await flow.find_resource(url, challenge, endpoint.tls)
        auth.scopes = challenge.get("scope", "").split() or resource.scopes_supported or []
        if not resource.authorization_servers:
            raise oauth.OAuthError("its metadata names no authorization server")
        auth.issuer = flow.secure(resource.authorization_servers[0], url)
        provider = await oauth.Provider.discover(auth.issuer)
    except oauth.OAuthError as error:
        auth.problem = f"OAuth discovery fails: {error}"
        return auth
    offers = {
        "cimd": provider.client_id_metadata_document_supported,
        "dcr": provider.registration_endpoint,
        "pre-registered": True,
    }
    auth.registration = [method for method, offered in offers.items() if offered]
    return auth


def _refusal(endpoint: WatchedEndpoint) -> Sighting | None:
    return next((s for s in endpoint.seen if s.status == 401 or "WWW-Authenticate" in s.headers), None)


async def _refusal_without_headers(endpoint: WatchedEndpoint) -> Sighting | None:
    settings = endpoint.server.settings.model_copy(update={"headers": {}})
    anonymous = WatchedEndpoint(dataclasses.replace(endpoint.server, settings=settings))
    try:
        async with visits.legacy(anonymous.server, anonymous, revisions.LATEST_LEGACY.name, uses_sse=False):
            return _refusal(anonymous)
    finally:
        await anonymous.close()
