"""The `lsr` command. Building its parser imports neither torch nor any file reader."""
