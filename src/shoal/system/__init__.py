"""The host: its cores, memory, devices, network and scheduler, and the job's shared secret.

It imports only `_utils`, `job` and `errors`. Only `devices` and `transfers` import torch, so the
doctor can use the rest.
"""
