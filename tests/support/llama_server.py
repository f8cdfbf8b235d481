"""The real llama-server on loopback."""

import socket
import subprocess
from contextlib import contextmanager


@contextmanager
def serving(path, options="", slots=4):
    """Its URL at once: waiting for it is the product's job."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    fixed = f"--host 127.0.0.1 --port {port} -t 1 -np {slots} -c {256 * slots} --cache-ram 0"
    fixed += " --no-warmup --log-disable"
    with subprocess.Popen(["llama-server", "-m", path, *fixed.split(), *options.split()]) as process:
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()
