"""Process groups that span hosts: shared memory within each host, and Gloo between hosts.

Of `comm`, it imports only `transport`, `hosts` and `diagnosis`.
"""
