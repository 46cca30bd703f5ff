"""Network namespaces that stand in for hosts.

Each has a veth to a bridge, which lies in one more namespace, so nothing here touches the machine's
own network.
"""

import atexit
import os
import subprocess

FIRST = "192.0.2.1"


def make(count):
    """Their names. They last until this process ends."""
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
    return hosts


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True)
