"""Downloads of the built-in datasets, from an HTTP server on loopback that truncates responses."""

import hashlib
import struct
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pooch
import pytest

from qstrong.data import load_training_data
from qstrong.data.readers import builtin
from qstrong.exceptions import (
    InputNotFoundError,
)

IMAGES = np.random.default_rng(0).integers(0, 256, (40, 28, 28), dtype=np.uint8)
IMAGE_FILE, LABEL_FILE = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
FILES = {
    IMAGE_FILE: struct.pack(">4I", 0x803, *IMAGES.shape) + IMAGES.tobytes(),
    LABEL_FILE: struct.pack(">2I", 0x801, 40) + bytes([0, 1] * 20),
}


class TruncatingHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        file_name = self.path.removeprefix("/")
        self.server.requests.append(file_name)
        content = FILES[file_name]
        self.send_response(200)
        if self.server.sends_length:
            self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        is_truncated = len(self.server.requests) <= self.server.truncation_count
        self.wfile.write(content[: int(0.95 * len(content))] if is_truncated else content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), TruncatingHandler) as server:
        server.requests, server.truncation_count, server.sends_length = [], 0, True
        checksums = {name: hashlib.sha256(content).hexdigest() for name, content in FILES.items()}
        monkeypatch.setitem(builtin.DOWNLOADS, "mnist", (f"http://127.0.0.1:{server.server_port}/", checksums))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path)
        monkeypatch.setattr(pooch.core, "time", SimpleNamespace(sleep=lambda seconds: None))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("sends_length", [True, False])
def test_truncated_download_is_retried(server, sends_length):
    server.truncation_count, server.sends_length = 2, sends_length
    np.testing.assert_array_equal(load_training_data("mnist").x, IMAGES)
    assert server.requests == [IMAGE_FILE] * 3 + [LABEL_FILE]


def test_exhausted_retries_raise_and_leave_no_partial_file(server, tmp_path):
    server.truncation_count = 100
    with pytest.raises(InputNotFoundError, match=f"Cannot download .*{IMAGE_FILE}"):
        load_training_data("mnist")
    assert server.requests == [IMAGE_FILE] * 4
    assert list((tmp_path / "mnist").iterdir()) == []


def test_progress_restarts_on_retry_and_is_absent_for_cached_files(server, monkeypatch):
    bars = []

    @contextmanager
    def record_progress(description, total):
        assert not any(bar.is_open for bar in bars)
        bars.append(bar := SimpleNamespace(total=total, amounts=[], is_open=True))
        yield bar.amounts.append
        bar.is_open = False

    monkeypatch.setattr(builtin, "track_progress", record_progress)
    server.truncation_count = 1
    load_training_data("mnist")
    load_training_data("mnist")
    assert [bar.total for bar in bars] == [len(FILES[name]) for name in (IMAGE_FILE, IMAGE_FILE, LABEL_FILE)]
    truncated, *completed = bars
    assert 0.9 < sum(truncated.amounts) / truncated.total < 1
    assert all(sum(bar.amounts) >= bar.total and not bar.is_open for bar in completed)
