"""Tells an earlier report from any other file."""

import re

from hotloop._files import PathLike, require_kind

_START = re.compile(rb'<!doctype html>\n<html lang="en"><head>.*"Content-Security-Policy"')


def require_report(path: PathLike) -> None:
    require_kind(path, _START, "a report of hotloop's")
