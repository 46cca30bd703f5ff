"""Where each parameter lies in flat buffers. It is plain data, and imports no sibling folder."""
