"""Generated anatomy and a simulated scanner, for the demo, training and evaluation. No correction imports this."""
