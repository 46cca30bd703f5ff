"""Where a step's time, arithmetic and memory go. `Engine.profile` is the way in."""
