import os
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx

PROGRAMS = Path(sys.executable).parent
ISOLATED = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]  # a network with only loopback


def eventually(look, seconds=240):
    """What `look` returns, once that is true."""
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.5)
    return found


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def running(log, command, **options):
    with (
        log.open("a") as output,
        subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True, **options) as process,
    ):
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def serving(folder, program, *arguments, port=None, health="health", **environment):
    """A library's own server on a loopback port, with its log in `folder`. Yields its address."""
    port, log = port or free_ports(1)[0], folder / f"{Path(program).stem}.log"
    command = [PROGRAMS / program, *arguments, "--host", "127.0.0.1", "--port", str(port)]
    environment = os.environ | environment | {"PATH": f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"}
    with running(log, command, cwd=folder, env=environment) as server:
        eventually(lambda: server.poll() is not None or answers(f"http://127.0.0.1:{port}/{health}"))
        assert server.poll() is None, log.read_text()
        yield f"http://127.0.0.1:{port}"


def answers(url):
    try:
        return httpx.get(url).is_success
    except httpx.TransportError:
        return False


@contextmanager
def tls_proxy(target, folder):
    """Yields an HTTPS address with a path, at which `target` is served. Like nginx, it rewrites the Host header."""
    target = httpx.URL(target)

    class Forward(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = [(name, value) for name, value in self.headers.items() if name != "Host"]
            url = target.join(self.path.removeprefix("/label"))
            reply = httpx.request(self.command, url, headers=headers, content=body, trust_env=False)
            self.send_response_only(reply.status_code)
            for header in reply.headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(reply.content)

        def do_POST(self):
            self.do_GET()

    certificate = ["-subj", "/CN=127.0.0.1", "-keyout", folder / "key", "-out", folder / "certificate"]
    subprocess.run(["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *certificate], capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "certificate", folder / "key")
    with ThreadingHTTPServer(("127.0.0.1", 0), Forward) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"https://127.0.0.1:{server.server_port}/label"
        finally:
            server.shutdown()


@contextmanager
def webhook():
    """Yields an address, and the list of the texts that have been posted to it."""
    received = []

    class Receive(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response_only(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Receive) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", received
        finally:
            server.shutdown()
