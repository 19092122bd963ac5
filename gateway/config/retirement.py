"""The stages by which a legacy revision is switched off."""

from datetime import date
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator
from yarl import URL

from gateway.config.types import HttpUrl, Section
from gateway.protocol.revisions import LEGACY


def _day(value: Any) -> Any:
    try:
        return date.fromisoformat(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError("expected a date such as 2027-03-31") from None


Day = Annotated[date, BeforeValidator(_day)]


class Retirement(Section):
    stage: Literal["allow", "warn", "refuse"]
    sunset: Day | None = None
    link: Annotated[HttpUrl, AfterValidator(lambda url: str(URL(url)))] | None = None

    @model_validator(mode="before")
    @classmethod
    def _stage_alone(cls, value: Any) -> Any:
        return {"stage": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _every_setting_acts(self) -> Self:
        if self.stage == "allow" and (self.sunset or self.link):
            raise ValueError("'sunset' and 'link' do nothing at the stage 'allow'")
        return self


def _legacy_revision(name: str) -> str:
    if name != "legacy" and name not in LEGACY:
        raise ValueError(f"expected 'legacy' or one of {', '.join(LEGACY)}")
    return name


Retirements = dict[Annotated[str, AfterValidator(_legacy_revision)], Retirement]
