"""The chat page at /. Its files hold no secret, so they need no API key; the requests that it makes do."""

from pathlib import Path

from fastapi import APIRouter, HTTPException, Request, Response

router = APIRouter(include_in_schema=False)

_FOLDER = Path(__file__).parent
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
PATHS = {"/": _FOLDER / "index.html"} | {
    f"/page/{file.relative_to(_FOLDER).as_posix()}": file for file in _FOLDER.rglob("*") if file.suffix in _TYPES
}
_HEADERS = {
    # No other origins and no inline scripts, so that injected markup could neither run nor leak data.
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # or a link that a model wrote would be looked up without a click
    "Cache-Control": "no-cache",
}


@router.get("/")
@router.get("/page/{name:path}")
async def serve_file(http: Request) -> Response:
    name = http.path_params.get("name")
    if not (file := PATHS.get("/" if name is None else f"/page/{name}")):
        raise HTTPException(404)
    return Response(file.read_bytes(), headers=_HEADERS, media_type=_TYPES[file.suffix])
