"""How the engines of a job exchange small values, and learn that a rank has failed."""
