"""A process group that spans hosts: shared memory inside each, and Gloo's messages between them."""
