"""The patterns that users build, and how they lower to a `BlockLut` or a `KeyIndex`."""
