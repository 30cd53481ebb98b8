"""The chat page at /. Its files hold no secret, so they need no API key; the requests that it makes do."""

from importlib import resources

from fastapi import APIRouter, Request, Response

router = APIRouter(include_in_schema=False)

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_FILES = {file.name: file for file in resources.files(__package__).iterdir()}
PATHS = {"/": "index.html"} | {f"/page/{name}": name for name in _FILES if name.rpartition(".")[2] in _TYPES}
_HEADERS = {
    # No other origins and no inline scripts, so that injected markup could neither run nor leak data.
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


async def _serve_file(http: Request) -> Response:
    name = PATHS[http.scope["route"].path]
    return Response(_FILES[name].read_bytes(), headers=_HEADERS, media_type=_TYPES[name.rpartition(".")[2]])


for _path in PATHS:
    router.add_api_route(_path, _serve_file)
