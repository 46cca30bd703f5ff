"""A stand-in for the Hugging Face Hub's datasets, on the loopback interface."""

import hashlib
import json
import re
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import parse_qs, unquote

import datasets
from huggingface_hub import constants

COMMIT = "a" * 40
_URL = re.compile(r"/(api/)?datasets/([^/]+/[^/]+)(?:/([\w-]+)/[^/]+/?(.*))?")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, _, query = self.path.partition("?")
        match = _URL.fullmatch(unquote(path))
        is_api, name, action, inner = match.groups() if match else [None] * 4
        if (files := self.server.repositories.get(name)) is None:
            return self._reply(404, b"", "RepoNotFound")
        if not is_api:
            if inner not in files:
                return self._reply(404, b"", "EntryNotFound")
            return self._reply(200, files[inner].encode())
        entries = {n: {"type": "file", "size": len(text.encode())} for n, text in files.items()}
        entries |= {n.split("/")[0]: {"type": "directory"} for n in files if "/" in n}
        if action == "tree":
            is_deep = "true" in query.lower().partition("recursive=")[2][:4]
            names = [n for n in entries if n.startswith(inner) and n != inner]
            names = [n for n in names if is_deep or n.rpartition("/")[0] == inner]
        elif action == "paths-info":
            form = self.rfile.read(int(self.headers["Content-Length"])).decode()
            names = [n for n in parse_qs(form)["paths"] if n in entries]
        else:
            info = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
            return self._reply(200, json.dumps(info).encode())
        listing = [entries[n] | {"path": n, "oid": COMMIT} for n in names]
        return self._reply(200, json.dumps(listing).encode())

    do_HEAD = do_POST = do_GET

    def _reply(self, status, body, error=""):
        self.send_response(status)
        headers = {"X-Repo-Commit": COMMIT, "X-Error-Code": error, "Content-Length": len(body)}
        for name, value in (headers | {"ETag": hashlib.sha1(body).hexdigest()}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def log_message(self, *_):
        pass


@contextmanager
def serving(repositories, cache):
    """`repositories` has each dataset's files, as text by their paths."""
    with ExitStack() as stack:
        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _Handler))
        server.repositories, url = repositories, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        stack.callback(server.shutdown)
        settings = {"HF_ENDPOINT": url, "USE_PARQUET_EXPORT": False, "HF_DATASETS_CACHE": cache}
        settings |= {"DOWNLOADED_DATASETS_PATH": cache / "downloads"}
        stack.enter_context(mock.patch.multiple(datasets.config, **settings))
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(cache),
        }
        stack.enter_context(mock.patch.multiple(constants, **settings))
        yield
