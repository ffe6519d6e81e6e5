"""Serves several models behind one endpoint on Ray Serve. Only `build_app` is public."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from paceline.utils.api_keys import server_keys
from paceline.utils.checks import check_known, refuse
from paceline.utils.paths import expand_home

if TYPE_CHECKING:
    from ray.serve import Application

__all__ = ["build_app"]


def build_app(arguments: Mapping[str, str]) -> "Application":
    """Builds a fleet's application, for `serve run` and KubeRay.

    The argument `file` is the path of a fleet file. API keys are read from PACELINE_API_KEY.
    """
    from paceline.fleet.application import application
    from paceline.fleet.file import read_fleet

    check_known(arguments, ["file"], "argument")
    if not isinstance(file := arguments.get("file"), str):
        refuse("file", file, "the path of a fleet file")
    return application(read_fleet(Path(expand_home(file))), server_keys())
