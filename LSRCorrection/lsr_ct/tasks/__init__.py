"""One file per task: which rays are trusted, and how the result is assembled."""
