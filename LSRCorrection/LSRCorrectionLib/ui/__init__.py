"""The panel, and what it shows in the views."""
