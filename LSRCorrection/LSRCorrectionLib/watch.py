"""Notice change by comparing values.

The panel looks at the scene from a timer. One observer for each slice view, volume, transform and segment would have
to follow every node that comes and goes, and Slicer swallows an exception in any of them.
"""


class Watch:
    def __init__(self) -> None:
        self._seen: dict[str, tuple[object, ...]] = {}

    def __bool__(self) -> bool:
        return bool(self._seen)

    def changed(self, name: str, *values: object) -> bool:
        """Whether these values differ from the last ones given under this name. The first always do."""
        differs = self._seen.get(name) != values
        self._seen[name] = values
        return differs

    def forget_all_but(self, name: str) -> None:
        self._seen = {key: values for key, values in self._seen.items() if key == name}
