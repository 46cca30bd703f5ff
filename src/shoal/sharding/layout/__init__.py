"""Where each parameter lies in flat buffers. It is plain data, and needs no other rank."""
