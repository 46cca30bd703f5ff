"""What an error recommends to a user whose model an axis cannot split."""

# The other axes suit only some models, so they could refuse in their turn.
OTHER_SPLITS = (
    "Use pipeline_parallel, which divides a model's repeated blocks among the ranks, or stage=3 "
    "alone, which shards any model."
)


def advise(setting: str) -> str:
    """For a model whose sequences cannot be split by this setting."""
    return "Use activation checkpointing instead." if setting == "sequence_chunk" else OTHER_SPLITS
