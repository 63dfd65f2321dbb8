"""Index notation: nodes, simplifier, printer and evaluator."""
