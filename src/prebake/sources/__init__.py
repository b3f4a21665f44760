"""Files to records: list the files, plan tasks over them, and read each task as units."""

from prebake.sources.listing import list_files
from prebake.sources.plan import Piece, Task, plan_tasks
from prebake.sources.read import extent, lines_before, read_units
from prebake.sources.unit import Origin, Unit

__all__ = ["Origin", "Piece", "Task", "Unit", "extent", "lines_before", "list_files", "plan_tasks", "read_units"]
