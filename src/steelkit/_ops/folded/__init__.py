"""Products that end in a fold, and losses over a vocabulary: their Ops and their gradients."""
