"""The host: its cores, memory, devices, network and scheduler, and the job's shared secret.

It imports only `_utils` and `errors`. Only `devices` imports torch, so the doctor can use the rest.
"""
