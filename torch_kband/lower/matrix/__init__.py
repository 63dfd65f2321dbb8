"""The chunked lowering of recurrences whose state is a matrix: S <- diag(decay) S + sum of key (value + read S)."""
