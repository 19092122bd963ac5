"""The settings, and the reading of a file into them."""

from gateway.config.backend import BackendSettings
from gateway.config.loader import ConfigError, load
from gateway.config.settings import Limits, Settings

__all__ = ["BackendSettings", "ConfigError", "Limits", "Settings", "load"]
