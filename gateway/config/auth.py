"""Who may call the gateway, and how the gateway proves itself to a backend."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, StringConstraints, field_validator, model_validator
from yarl import URL

from gateway.config.types import HttpUrl, OneOrMany, Port, Section, Timeout

Algorithm = Literal[
    "RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"
]  # public-key ones only: whoever can check an HMAC can also make one


def _matching(pattern: str, expected: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"expected {expected}")
        return value

    return AfterValidator(check)


Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Scopes = Annotated[
    list[Annotated[str, _matching(r"[!#-\[\]-~]+", "one scope, without spaces or quotes")]], OneOrMany
]
ApiKey = Annotated[Text, _matching(r"[!-~]+", "a key of printable ASCII characters, without spaces")]
AppScheme = Annotated[
    str,
    _matching(r"(?!(https?|javascript|data|file)$)[a-z][a-z0-9+.-]*", "an app's own scheme, such as vscode"),
]


class JwtSettings(Section):
    issuer: HttpUrl
    audience: Annotated[list[Text], OneOrMany] = []
    jwks_url: HttpUrl | None = None
    algorithms: Annotated[list[Algorithm], OneOrMany] = []
    keys_refresh: Timeout = 300


class BridgeSettings(Section):
    issuer: HttpUrl
    client_id: Text
    client_secret: Text | None = Field(default=None, repr=False)
    scopes: Scopes = ["email"]
    claims: Annotated[list[Text], OneOrMany] = ["email", "email_verified", "groups", "roles"]
    dynamic_registration: bool = True
    private_document_hosts: Annotated[list[Annotated[Text, AfterValidator(str.lower)]], OneOrMany] = []
    redirect_schemes: Annotated[list[AppScheme], OneOrMany] = []
    token_ttl: Timeout = 900
    login_ttl: Timeout = 7 * 86400


class AuthSettings(Section):
    api_keys: dict[Text, ApiKey] = Field(default={}, repr=False)
    jwt: JwtSettings | None = None
    bridge: BridgeSettings | None = None
    scopes: Scopes = []
    name_claim: Text = "sub"

    @field_validator("api_keys")
    @classmethod
    def _one_caller_a_key(cls, keys: dict[str, str]) -> dict[str, str]:
        if len(set(keys.values())) < len(keys):
            raise ValueError("two callers have the same key")
        return keys

    @model_validator(mode="after")
    def _every_setting_acts(self) -> Self:
        if not (self.api_keys or self.has_users):
            raise ValueError("give 'api_keys', 'jwt' or 'bridge'")
        if not self.has_users and (idle := self.model_fields_set & {"scopes", "name_claim"}):
            raise ValueError(f"'{min(idle)}' applies only with 'jwt' or 'bridge'")
        if self.jwt and self.bridge and self.jwt.issuer != self.bridge.issuer:
            raise ValueError("'jwt' and 'bridge' need the same issuer, or two users could have one name")
        return self

    def admits_all_of(self, other: "AuthSettings | None") -> bool:
        """Whether these are the other settings, but for added keys."""
        if other is None or not self.api_keys.items() >= other.api_keys.items():
            return False
        return self.model_dump(exclude={"api_keys"}) == other.model_dump(exclude={"api_keys"})

    @property
    def has_users(self) -> bool:
        return bool(self.jwt or self.bridge)


class BackendOAuth(Section):
    grant: Literal["login", "client_credentials", "token_exchange"]
    issuer: HttpUrl | None = None
    client_id: Text | None = None
    client_secret: Text | None = Field(default=None, repr=False)
    scopes: Scopes = []
    resource: Text | None = None
    audience: Text | None = None
    client_metadata_url: HttpUrl | None = None
    callback_port: Port = 0

    @field_validator("client_metadata_url")
    @classmethod
    def _can_be_a_client_id(cls, url: str | None) -> str | None:
        if url and (URL(url).scheme != "https" or URL(url).path == "/"):
            raise ValueError("expected an https:// URL with a path")
        return url

    @model_validator(mode="after")
    def _every_setting_acts(self) -> Self:
        is_login = self.grant == "login"
        # Unattended, the secret goes only where the operator said, not where a backend points.
        if not is_login and not (self.issuer and self.client_id and self.client_secret):
            raise ValueError(f"'grant: {self.grant}' needs 'issuer', 'client_id' and 'client_secret'")
        if self.client_secret and not self.client_id:
            raise ValueError("'client_secret' needs 'client_id'")
        if self.client_id and self.client_metadata_url:
            raise ValueError("give either 'client_id' or 'client_metadata_url'")
        others = {"resource", "audience"} if is_login else {"client_metadata_url", "callback_port"}
        if idle := self.model_fields_set & others:
            raise ValueError(f"'{min(idle)}' does nothing with 'grant: {self.grant}'")
        return self
