"""The `lsr` command: one module for each subcommand. Building the parser imports neither torch nor any file reader."""
