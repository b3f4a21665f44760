"""Files to records: list the files, plan tasks over them, and read each task as units."""

from prebake.readers.listing import list_files
from prebake.readers.read import extent, lines_before, read_units
from prebake.readers.stored import portable
from prebake.readers.tasks import FileRange, Task, plan_tasks
from prebake.readers.unit import Unit

__all__ = ["FileRange", "Task", "Unit", "extent", "lines_before", "list_files", "plan_tasks", "portable", "read_units"]
