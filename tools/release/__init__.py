"""The release train, on plain git. docs/releasing.md describes it."""
