"""The launchers' part of `--survive`: they find out who is left, and restart who is not.

- `views.py` decides who is in the job, from the statuses of the hosts.
- `peers.py` carries those statuses between the hosts.
- `ranks.py` runs this host's processes.
- `supervisor.py` acts on all of that, inside torchelastic's agent.

A rank's end of it is `system/membership.py`, and what it then does is `engine/survival/`.
"""
