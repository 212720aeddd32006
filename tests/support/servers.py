"""Servers on loopback, as fixtures: S3 through moto, HTTP, FTP and SFTP."""

import asyncio
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import fsspec
import pytest
from rig import Rig, s3_environment


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("s3")) as rig:
        yield rig.s3_server()


@pytest.fixture
def s3(endpoint, monkeypatch):
    for name, value in s3_environment(endpoint).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
    monkeypatch.setattr("workflow.store.lease.LEASE_SECONDS", 0.1)
    return fsspec.filesystem("s3", use_listings_cache=False)


@pytest.fixture
def url(s3):
    s3.mkdir(bucket := uuid.uuid4().hex)
    return f"s3://{bucket}/sets/out.zarr"


@pytest.fixture
def web(tmp_path):
    """Serves tmp_path by ranges. `failures` are the statuses of its next answers."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version, wbufsize = "HTTP/1.1", -1

        def do_GET(self):
            server.asked.append(self.path)
            server.headers.append(self.headers)
            server.busy.append(self)
            server.most = max(server.most, len(server.busy))
            time.sleep(server.delay)
            server.busy.remove(self)
            file = tmp_path / urlsplit(self.path).path.lstrip("/")
            status = server.failures.pop() if server.failures else 200 if file.is_file() else 404
            content = file.read_bytes() if status == 200 else b""
            if span := server.serves_ranges and self.headers["Range"]:
                first, last = map(int, span.removeprefix("bytes=").split("-"))
                content = content[first : last + 1]
            self.send_response(status)
            self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size, serves_ranges, delay, most = 128, True, 0, 0

    with Server(("127.0.0.1", 0), Handler) as server:
        server.asked, server.headers, server.busy, server.failures = [], [], [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def ftp(tmp_path):
    """The URL and options of tmp_path."""
    from pyftpdlib.authorizers import DummyAuthorizer
    from pyftpdlib.handlers import FTPHandler
    from pyftpdlib.ioloop import IOLoop
    from pyftpdlib.servers import FTPServer

    class Handler(FTPHandler):
        authorizer = DummyAuthorizer()

    def serve():
        while not stopped.is_set():
            server.serve_forever(0.01, blocking=False, handle_exit=False)
        server.close_all()

    Handler.authorizer.add_user("reader", "dummy-password", str(tmp_path), "elradfmw")
    server, stopped = FTPServer(("127.0.0.1", 0), Handler, IOLoop()), threading.Event()
    (thread := threading.Thread(target=serve)).start()
    yield (
        f"ftp://127.0.0.1:{server.address[1]}",
        {"username": "reader", "password": "dummy-password"},
    )
    stopped.set()
    thread.join()


@pytest.fixture
def sftp(tmp_path):
    """The URL and options of tmp_path."""
    import asyncssh

    class Server(asyncssh.SSHServer):
        def password_auth_supported(self):
            return True

        def validate_password(self, username, password):
            return password == "dummy-password"

    async def listen():
        return await asyncssh.listen(
            "127.0.0.1",
            0,
            server_factory=Server,
            server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
            sftp_factory=lambda channel: asyncssh.SFTPServer(channel, chroot=bytes(tmp_path)),
            gss_host=None,
        )

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(listen())
    (thread := threading.Thread(target=loop.run_forever)).start()
    login = {"username": "reader", "password": "dummy-password"}
    options = login | {"allow_agent": False, "look_for_keys": False}
    yield f"sftp://127.0.0.1:{server.get_port()}", options
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    server.close()
