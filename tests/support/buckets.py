"""A real S3 server on loopback: SeaweedFS."""

import contextlib
import json
import shutil
import socket
import subprocess

import pytest

from tests.support.cluster import wait_until

needs_s3 = pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS")

_PARTS = "master", "volume", "filer", "s3"
_KEY, _SECRET = "tester", "not-a-secret"


class S3Server:
    def __init__(self, folder):
        with contextlib.ExitStack() as held:
            sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(8)]
            ports = [each.getsockname()[1] for each in sockets]
        identity = {"name": _KEY, "credentials": [{"accessKey": _KEY, "secretKey": _SECRET}]}
        (config := folder / "s3.json").write_text(
            json.dumps({"identities": [identity | {"actions": ["Admin"]}]})
        )
        flags = [f"-{part}.port{kind}" for part in _PARTS for kind in ("", ".grpc")]
        self._command = [
            *("weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}"),
            *(f"-s3.config={config}", "-s3.port.iceberg=0", "-master.telemetry=false"),
            *("-master.volumeSizeLimitMB=1024", "-volume.max=64"),
            *(f"{flag}={port}" for flag, port in zip(flags, ports, strict=True)),
        ]
        self._folder, self._endpoint = folder, f"http://127.0.0.1:{ports[6]}"
        self.env = {
            "AWS_ENDPOINT_URL": self._endpoint,
            "AWS_ACCESS_KEY_ID": _KEY,
            "AWS_SECRET_ACCESS_KEY": _SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.start()

    def start(self):
        import s3fs

        def takes_files():
            assert self._process.poll() is None, (self._folder / "log").read_text()[-2000:]
            with contextlib.suppress(Exception):
                self.files.makedirs("bucket", exist_ok=True)
                self.files.pipe_file("bucket/ready", b"ready")
                return self.files.cat_file("bucket/ready")

        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                self._command, stdout=log, stderr=log, cwd=self._folder
            )
        self.files = s3fs.S3FileSystem(
            key=_KEY, secret=_SECRET, endpoint_url=self._endpoint, use_listings_cache=False
        )
        wait_until(takes_files)

    def close(self):
        self._process.kill()
        self._process.wait()
