"""`dimc serve`, as a process that a test starts on a free port of this machine."""

import http.client
import json
import subprocess
import sys
from contextlib import closing, contextmanager


@contextmanager
def serving(*arguments, is_quiet=True, **options):
    """Its address and its process. It has to end well, and unless it is told otherwise without a word."""
    command = [sys.executable, "-m", "dimc", "serve", "--port=0", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            first_line = process.stderr.readline()
            address = first_line.strip().rpartition("http://")[2]
            assert address.startswith("127.0.0.1:"), first_line
            yield address, process
        finally:
            process.terminate()
        complaints = process.stderr.read()
        status = process.wait()
        assert (complaints if is_quiet else "", status) == ("", 0), f"status {status}: {complaints}"


def ask(address, path, body=None, timeout=60, **headers):
    with closing(http.client.HTTPConnection(address, timeout=timeout)) as connection:
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request(
            "GET" if body is None else "POST", path, body, {k.replace("_", "-"): v for k, v in headers.items()}
        )
        response = connection.getresponse()
        return response.status, response.read().decode(errors="replace")


def metrics(address):
    """Each sample under its name with its labels."""
    lines = ask(address, "/metrics")[1].splitlines()
    return {name: float(value) for name, _, value in (each.rpartition(" ") for each in lines if each[0] != "#")}
