"""The reference pages that are written from the code whenever the site is built."""

from generators.classes import classes_page
from generators.commands import commands_page
from generators.settings import settings_page

GENERATED = {
    "reference/commands.md": commands_page,
    "reference/settings.md": settings_page,
    "reference/classes.md": classes_page,
}
"""The function that writes each page's body."""
