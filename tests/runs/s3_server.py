"""SeaweedFS on loopback ports, as a real S3 server, behind a relay that a test can cut."""

import json
import shutil
import socket
import socketserver
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

KEY, SECRET = "test-key", "test-secret"


def find_weed():
    return shutil.which("weed") or shutil.which("weed", path=Path(__file__).parents[2] / ".seaweedfs/bin")


@contextmanager
def running_server():
    """Yields the port of a server that has the bucket `runs`."""
    import s3fs

    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    with ExitStack() as stack:
        ports = {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in names}
    with tempfile.TemporaryDirectory(prefix="s3") as folder, Path(folder, "log").open("w") as log:
        user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        Path(folder, "s3.json").write_text(json.dumps({"identities": [user]}))
        options = ports | {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 64,
            "volume.max": 32,
            "volume.minFreeSpace": 0,
            "filer.localSocket": f"{folder}/filer.sock",
            "s3.localSocket": f"{folder}/s3.sock",
            "s3.port.iceberg": 0,
            "s3.config": f"{folder}/s3.json",
        }
        command = [find_weed(), "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
        with subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server:
            try:
                deadline = time.monotonic() + 120
                while True:
                    with socket.socket() as probe:
                        if not probe.connect_ex(("127.0.0.1", ports["s3.port"])):
                            break
                    assert server.poll() is None and time.monotonic() < deadline, Path(folder, "log").read_text()
                    time.sleep(0.1)
                s3fs.S3FileSystem(**client_settings(ports["s3.port"]), skip_instance_cache=True).mkdir("runs")
                yield ports["s3.port"]
            finally:
                server.kill()


@cache
def _session():
    """Shared, because a new one takes a second to load S3's description."""
    from aiobotocore.session import AioSession

    return AioSession()


def client_settings(port):
    return {
        "session": _session(),
        "key": KEY,
        "secret": SECRET,
        "endpoint_url": f"http://127.0.0.1:{port}",
        "config_kwargs": {"retries": {"total_max_attempts": 1}, "proxies": {}},
    }


class Relay(socketserver.ThreadingTCPServer):
    """Passes bytes to and from `port`, until `bytes_left` have gone to it. Then every connection breaks."""

    daemon_threads = True
    bytes_left = float("inf")

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self._port = port
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def finish_request(self, client, address):
        with socket.create_connection(("127.0.0.1", self._port)) as server:
            threading.Thread(target=self._pass, args=(server, client, 0), daemon=True).start()
            self._pass(client, server, 1)

    def _pass(self, source, target, cost):
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (content := source.recv(2**16)) and self.bytes_left > 0:
                self.bytes_left -= cost * len(content)
                target.sendall(content)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
