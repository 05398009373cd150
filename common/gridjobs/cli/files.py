"""The command reads scripts and other text as it reads sheets."""

from gridjobs.sheets.files import read_text as read_text
