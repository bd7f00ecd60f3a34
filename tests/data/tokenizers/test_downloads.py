"""`fetch`, against a stand-in hub on the loopback interface."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from t5x_lite.data.downloads import fetch
from t5x_lite.data.tokenizers.loading import load_tokenizer
from t5x_lite.errors import InputError

FILES = {"config.json": b"{}", "vocab.txt": b"[PAD]\n[UNK]\n[SEP]\nka\n"}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        name, _, filename = self.path[1:].partition("/resolve/")
        content = FILES.get(filename.partition("/")[2], b"") if name in ("a/model", "a/mirrored") else b""
        status, code = {
            "a/model": (404, "EntryNotFound"),
            "a/mirrored": (403, ""),
            "a/gated": (401, "GatedRepo"),
        }.get(name, (401, "RepoNotFound"))
        self.send_response(200 if content else status)
        self.send_header("X-Error-Code", "" if content else code)
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def stop_hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("T5X_LITE_CACHE", str(tmp_path / "ours"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)

    def stop():
        server.shutdown()
        server.server_close()

    yield stop
    stop()


@pytest.mark.parametrize("name", ["a/model", "a/mirrored"])
def test_a_file_that_is_missing_is_none(name, stop_hub):
    assert fetch(name, "tokenizer.json") is None
    assert fetch(name, "vocab.txt").read_bytes() == FILES["vocab.txt"]


@pytest.mark.parametrize("name", ["a/model", "a/mirrored"])
def test_what_was_loaded_once_loads_without_a_network(name, stop_hub):
    fingerprint = load_tokenizer(name).fingerprint
    stop_hub()
    assert load_tokenizer(name).fingerprint == fingerprint


def test_offline_mode_takes_the_cache_as_complete(stop_hub, monkeypatch):
    for filename in FILES:
        fetch("a/mirrored", filename)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_tokenizer("a/mirrored").encode("ka") == [3]
    with pytest.raises(InputError, match="cannot be reached"):
        fetch("a/model", "config.json")


@pytest.mark.parametrize(
    ("name", "cause"), [("a/typo", "Check the spelling"), ("a/gated", "Accept its terms")]
)
def test_a_refusal_is_explained(name, cause, stop_hub):
    with pytest.raises(InputError, match=cause):
        load_tokenizer(name)


def test_no_network_is_not_taken_for_a_missing_file(stop_hub):
    fetch("a/model", "config.json")
    stop_hub()
    with pytest.raises(InputError, match="cannot be reached"):
        fetch("a/model", "vocab.txt")


@pytest.mark.parametrize("path", ["./absent", "a/b/c", "spiece.model", "models/vocab.txt", ""])
def test_a_path_is_not_looked_for_on_the_hub(path, stop_hub):
    with pytest.raises(InputError, match="no file or folder"):
        load_tokenizer(path)
