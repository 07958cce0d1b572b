"""`python -m lsr_ct` is the `lsr` command."""

from .cli.main import run

if __name__ == "__main__":
    run()
