"""The exceptions that users are meant to see.

The engine's messages name no command option and no control of the panel. Where the next step is to set one, the error
has a type of its own, and each front end looks up its words for that type with `worded`.
"""

from collections.abc import Mapping

OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "failed to allocate", "bad_alloc")


class LsrError(Exception):
    """Something the user can put right. The message is one line: the cause, then the next step."""


class ChoiceError(LsrError):
    """A cause that the user answers by setting an option. Raise a subclass, with the cause alone as its argument."""

    next_step = ""
    """Words that hold wherever LSR runs, for Python callers and for front ends that have none of their own."""

    def __str__(self) -> str:
        return f"{self.args[0]} {self.next_step}"


class NotHounsfieldError(ChoiceError):
    next_step = "If this is CT, give the grey values of air and water (-1000 and 0 if they are HU after all)."


class OutputExistsError(ChoiceError):
    next_step = "Choose another name, or force its replacement."


class SeriesChoiceError(ChoiceError):
    """The input holds several series, or not the one asked for. The cause lists those that it holds."""

    next_step = "Choose one by its number."


class PhaseChoiceError(ChoiceError):
    """A series holds several phases, or not the one asked for. The cause lists those that it holds."""

    next_step = "Choose one phase by its number."


class StructureChoiceError(ChoiceError):
    """A structure set holds several structures, or not the one asked for. The cause lists those that it holds."""

    next_step = "Choose the structure of the metal by its name."


class SpacingError(ChoiceError):
    next_step = "Give the spacing of columns, rows and slices in millimetres."


class DeviceError(ChoiceError):
    """The graphics card does not work, or ran out of memory."""

    next_step = "Choose the CPU as the device."


NextSteps = Mapping[type[ChoiceError], str]

COMMAND_STEPS: NextSteps = {
    NotHounsfieldError: (
        "If this is CT, give its grey values with --air and --water (-1000 and 0 if they are HU after all)."
    ),
    OutputExistsError: "Choose another name, or pass --force to replace it.",
    SeriesChoiceError: "Choose one with --series.",
    PhaseChoiceError: "Choose one with --phase.",
    StructureChoiceError: "Choose the metal's with --structure.",
    SpacingError: "Give it in millimetres with --spacing COLUMN ROW SLICE.",
    DeviceError: "Pass --device cpu.",
}
"""The words of the `lsr` command, on its standard error and in a batch's table."""


def worded(error: LsrError, next_steps: NextSteps) -> str:
    """The message, with the front end's own next step where it has one for this type of error."""
    if isinstance(error, ChoiceError):
        return f"{error.args[0]} {next_steps.get(type(error), error.next_step)}"
    return str(error)


def as_lsr_error(error: BaseException) -> LsrError | None:
    """The failure as one that the user can put right, or `None` if it is a fault of the program."""
    if isinstance(error, LsrError):
        return error
    text = str(error)
    short_of_memory = isinstance(error, RuntimeError) and any(sign in text.lower() for sign in OUT_OF_MEMORY)
    if short_of_memory and "CUDA" in text:
        return DeviceError("The graphics card ran out of memory.")
    if short_of_memory or isinstance(error, MemoryError):
        return LsrError("The computer ran out of memory. Close other programs, or split the scan along its axis.")
    if isinstance(error, OSError):
        where = f": {error.filename}" if error.filename else ""
        return LsrError(f"{error.strerror or text}{where}. Check the path and the disk.")
    return None


def explain(error: BaseException) -> str | None:
    """The failure in one line, as the `lsr` command words it, or `None` if it is a fault of the program."""
    known = as_lsr_error(error)
    return None if known is None else " ".join(worded(known, COMMAND_STEPS).split())
