"""What the console, batch mode and the panel share: the scene's nodes, and the jobs that work on them. Free of Qt."""
