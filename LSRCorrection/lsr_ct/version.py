"""The release number, which the package, the extension and every record share."""

VERSION = "0.1.0"
