"""Network namespaces that stand in for hosts.

Each has a veth to a bridge, which lies in one more namespace, so nothing here touches the machine's
own network.
"""

import atexit
import os
import subprocess
import sys
from pathlib import Path

FIRST = "192.0.2.1"
_LINES = []  # Each ends when its input closes, and so with this process.


def make(count, delay=0):
    """Their names. They last until this process ends.

    Packets to and from the first are delayed by `delay` milliseconds, each way.
    """
    hub, *hosts = names = [f"shoal-{os.getpid()}-{index}" for index in range(count + 1)]
    for name in names:
        ip(f"netns add {name}")
        atexit.register(ip, f"netns delete {name}")
    ip(f"-n {hub} link add hub type bridge")
    ip(f"-n {hub} link set hub up")
    for index, host in enumerate(hosts, 1):
        ip(f"-n {hub} link add port{index} type veth peer name eth0 netns {host}")
        ip(f"-n {hub} link set port{index} master hub up")
        ip(f"-n {host} address add 192.0.2.{index}/24 dev eth0")
        ip(f"-n {host} link set eth0 up")
        ip(f"-n {host} link set lo up")
    if delay:
        _delay(hub, "port1", delay)
    return hosts


def _delay(hub, port, milliseconds):
    ip(f"-n {hub} link add near type bridge")
    ip(f"-n {hub} link set near up")
    ip(f"-n {hub} link set {port} master near")
    for tap, bridge in (("tap0", "near"), ("tap1", "hub")):
        ip(f"-n {hub} tuntap add {tap} mode tap")
        ip(f"-n {hub} link set {tap} master {bridge} txqueuelen 20000 up")
    script = Path(__file__).with_name("delay_line.py")
    command = [
        "ip",
        "netns",
        "exec",
        hub,
        sys.executable,
        script,
        str(milliseconds),
        "tap0",
        "tap1",
    ]
    _LINES.append(line := subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    assert line.stdout.readline()


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True)
