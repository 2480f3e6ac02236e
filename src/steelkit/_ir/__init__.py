"""What the layers say to each other: dtypes, Views, expressions and Problems."""
