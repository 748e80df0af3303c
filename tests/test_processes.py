"""Several fleets on one machine never choose the same port."""

import socket
import subprocess
import sys

from earmark.processes import LOOPBACK, free_port


def test_another_process_gets_no_port_that_this_one_has_yet_to_listen_on():
    ours = {free_port() for _ in range(400)}  # Two unrelated draws of 400 would share about 16.
    program = "from earmark.processes import free_port; print(*(free_port() for _ in range(400)))"
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    theirs = set(map(int, printed.split()))
    assert (len(ours), len(theirs), ours & theirs) == (400, 400, set())


def test_a_preferred_port_is_kept_unless_something_listens_on_it():
    port = free_port()
    assert free_port(port) == port
    with socket.create_server((LOOPBACK, port)):
        assert free_port(port) != port
