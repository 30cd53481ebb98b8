"""A stand-in for the Hugging Face Hub, with one repository."""

import hashlib
import json
from urllib.parse import unquote

NAME, COMMIT = "org/model", "c0ffee" * 6 + "abcd"


def _blob(data):
    return hashlib.sha1(data).hexdigest()


class Hub:
    def __init__(self, files):
        self.files, self.fetched, self.commit = files, set(), COMMIT
        self.refusals = {}  # by a part of the path
        self.sizes = {}  # by name, for files that are listed as larger than they are

    def answer(self, request):
        path = unquote(request.path.partition("?")[0])
        if refusal := next((refusal for part, refusal in self.refusals.items() if part in path), None):
            return *refusal, b""
        if "/tree/" in path:
            listing = [
                {"type": "file", "path": name, "size": self.sizes.get(name, len(data)), "oid": _blob(data)}
                for name, data in self.files.items()
            ]
            return 200, {}, json.dumps(listing).encode()
        if path.startswith("/api/"):
            info = {"id": NAME, "sha": COMMIT if COMMIT in path else self.commit}
            return 200, {}, json.dumps(info | {"siblings": [{"rfilename": name} for name in self.files]}).encode()
        commit, _, name = path.partition("/resolve/")[2].partition("/")
        if name not in self.files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        self.fetched.add(name)
        return 200, {"X-Repo-Commit": commit, "ETag": _blob(self.files[name])}, self.files[name]
