"""The one exception that users are meant to see."""


class LsrError(Exception):
    """Something the user can put right. The message is one line: the cause, then the next step."""
