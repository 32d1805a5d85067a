"""A mock of the Hub's HTTP interface on loopback, with its access, visibility and card metadata rules."""

import base64
import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch
from urllib.parse import unquote, urlsplit

import yaml

TOKEN = "a-token-for-tests"
READ_ONLY_TOKEN = "a-read-only-token-for-tests"
USER = "me"
INHERITED_PREFIXES = ("HF_HUB_", "HF_TOKEN", "HF_XET_", "HUGGINGFACE_", "HUGGING_FACE_", "TRANSFORMERS_OFFLINE")
REPO_ID_PATTERN = re.compile(r"(?:[\w-]+/)?[\w.-]+", re.ASCII)


class MockHubServer(ThreadingHTTPServer):
    """As a context manager, it also hides the caller's Hub variables from subprocesses.

    Attributes:
        files: By repository id, the content of each file. Data sets have ids that start with `datasets/`.
        private: By repository id. A repository that is absent here is public.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), MockHubHandler)
        self.files, self.private, self.commits = {}, {}, []
        self.accepts_commits = True
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {
            "HF_ENDPOINT": self.url,
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DOWNLOAD_TIMEOUT": "300",
            "HF_HUB_ETAG_TIMEOUT": "300",
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": TOKEN,
        }
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __enter__(self):
        variables = {name: value for name, value in os.environ.items() if not name.startswith(INHERITED_PREFIXES)}
        self.environment_patch = patch.dict(os.environ, variables | self.environment, clear=True)
        self.environment_patch.start()
        return self

    def __exit__(self, *_):
        self.environment_patch.stop()
        self.shutdown()
        self.server_close()

    @property
    def revision(self):
        return f"{len(self.commits):040x}"


class Yaml12Loader(yaml.SafeLoader):
    """Also reads the numbers of YAML 1.2, such as `1e3`."""


Yaml12Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"\d+(e\d+)?$"), list("0123456789"))


def find_card_errors(content):
    """The violations of the Hub's schema, for the metadata fields that our cards have."""
    metadata = yaml.load(re.match(r"---\n(.*?)\n---\n", content, re.S)[1], Yaml12Loader)
    ids = {"base_model": metadata["base_model"]} if "base_model" in metadata else {}
    texts = {f"tags[{index}]": tag for index, tag in enumerate(metadata.get("tags", []))}
    for model in metadata.get("model-index", []):
        texts["model-index.name"] = model.get("name")
        for index, result in enumerate(model["results"]):
            ids[f"results[{index}].dataset.type"] = result["dataset"].get("type")
            texts[f"results[{index}].dataset.name"] = result["dataset"].get("name")
            texts[f"results[{index}].dataset.split"] = result["dataset"].get("split", "optional")
    errors = [
        f'"{key}" must be a non-empty string'
        for key, value in (texts | ids).items()
        if not (isinstance(value, str) and value)
    ]
    return errors + [
        f'"{key}" with value "{value}" fails to match the required pattern'
        for key, value in ids.items()
        if not REPO_ID_PATTERN.fullmatch(str(value))
    ]


class MockHubHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def get_token(self):
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        return token if token in (TOKEN, READ_ONLY_TOKEN) else None

    def can_read(self, name):
        return name in self.server.files and (self.get_token() or not self.server.private.get(name))

    def can_write(self, name):
        return self.get_token() == TOKEN and name.startswith(f"{USER}/")

    def reply_not_found(self):
        """A hidden repository looks like a missing one."""
        self.reply({"error": "Repository not found"}, 404 if self.get_token() else 401, X_Error_Code="RepoNotFound")

    def reply_forbidden(self):
        self.reply({"error": "This token has no write access to the namespace"}, 403)

    def reply_card_errors(self, content):
        errors = find_card_errors(content)
        self.reply({"errors": [{"message": error} for error in errors]}, 400 if errors else 200)

    def create_repository(self, request):
        hub, name = self.server, f"{request.get('organization') or USER}/{request['name']}"
        if not self.can_write(name):
            return self.reply_forbidden()
        if name in hub.files:
            return self.reply({"error": "The repository exists", "url": f"{hub.url}/{name}"}, 409)
        hub.files[name] = {}
        hub.private[name] = bool(request.get("private")) or request.get("visibility") == "private"
        return self.reply({"url": f"{hub.url}/{name}"})

    def do_POST(self):
        hub, path, body = self.server, urlsplit(self.path).path, self.rfile.read(int(self.headers["Content-Length"]))
        if path == "/api/validate-yaml":
            return self.reply_card_errors(json.loads(body)["content"])
        if not self.get_token():
            return self.reply({"error": "Invalid credentials"}, 401)
        if path == "/api/repos/create":
            return self.create_repository(json.loads(body))
        name, action = re.match(r"/api/models/([^/]+/[^/]+)/(\w+)", path).groups()
        if not self.can_read(name):
            return self.reply_not_found()
        if not self.can_write(name):
            return self.reply_forbidden()
        if action == "preupload":
            modes = [
                {"path": file["path"], "uploadMode": "regular", "shouldIgnore": False}
                for file in json.loads(body)["files"]
            ]
            return self.reply({"files": modes})
        if not hub.accepts_commits:
            return self.reply({"error": "Storage limit reached"}, 403)
        additions = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
        files = {file["path"]: base64.b64decode(file["content"]) for file in additions}
        if "README.md" in files and find_card_errors(files["README.md"].decode()):
            return self.reply_card_errors(files["README.md"].decode())
        hub.commits.append(files)
        hub.files[name] |= files
        return self.reply({"commitOid": hub.revision, "commitUrl": f"{hub.url}/{name}/commit/{hub.revision}"})

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        name, subpath = re.match(r"(?:/api(?:/models)?)?/((?:datasets/)?[^/]+(?:/[^/]+)?)/?(.*)", path).groups()
        if not self.can_read(name):
            return self.reply_not_found()
        files, (action, revision, file) = hub.files[name], [*subpath.split("/", 2), "", ""][:3]
        if action == "auth-check":
            return self.reply_forbidden() if revision == "write" and not self.can_write(name) else self.reply({})
        if not re.fullmatch(r"|main|[0-9a-f]{40}", revision):
            return self.reply({"error": f"Invalid revision: {revision}"}, 404, X_Error_Code="RevisionNotFound")
        if action in ("", "revision"):
            siblings, private = [{"rfilename": filename} for filename in files], hub.private.get(name, False)
            return self.reply({"id": name, "sha": hub.revision, "private": private, "tags": [], "siblings": siblings})
        if action == "tree" and not file:
            return self.reply(
                [
                    {"type": "file", "path": filename, "size": len(content), "oid": compute_digest(content)}
                    for filename, content in files.items()
                ]
            )
        if file not in files:
            return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=hub.revision)
        return self.reply(files[file], ETag=compute_digest(files[file]), X_Repo_Commit=hub.revision)

    do_HEAD = do_GET


def compute_digest(content):
    return hashlib.sha1(content).hexdigest()
