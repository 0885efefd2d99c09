"""The whole page as one HTML text, which loads nothing from anywhere."""

import base64
import json
import secrets
from pathlib import Path
from typing import Any

WEB = Path(__file__).with_name("web")
CHART_LIBRARY = WEB / "uplot"


def build_page(report: dict[str, Any] | None = None) -> str:
    """The dashboard's HTML. With a `report`, it takes its data from that and may make no request."""
    nonce = secrets.token_urlsafe(16)
    modules = {}
    for file in sorted(WEB.rglob("*.js")):
        name = file.relative_to(WEB).with_suffix("").as_posix()
        if not file.is_relative_to(CHART_LIBRARY):
            modules[name] = _data_url("text/javascript", f"{_text(file)}\n//# sourceURL={name}.js".encode())
    styles = [CHART_LIBRARY / "uPlot.min.css", *sorted(WEB.glob("*.css"))]
    return _text(WEB / "page.html").format(
        nonce=nonce,
        connect="'self'" if report is None else "'none'",
        icon=_data_url("image/svg+xml", (WEB / "icon.svg").read_bytes()),
        styles="\n".join(map(_text, styles)),
        licence=_text(CHART_LIBRARY / "LICENSE"),
        charts=_text(CHART_LIBRARY / "uPlot.iife.min.js"),
        modules=json.dumps({"imports": modules}),
        report=as_json_text(report).replace("<", "\\u003c"),  # so no text can close its element
    )


def as_json_text(value: Any) -> str:
    try:
        return json.dumps(value, separators=(",", ":"), allow_nan=False)
    except ValueError:  # a browser refuses NaN and Infinity
        return as_json_text(json.loads(json.dumps(value), parse_constant=lambda _: None))


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def _data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};charset=utf-8;base64,{base64.b64encode(content).decode()}"
