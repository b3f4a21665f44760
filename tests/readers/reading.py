"""Read files as the pipeline does, and number their records as an error would."""

from prebake import readers
from prebake.errors import BadRecord
from prebake.recipe.schema import Source

UNIT = 8 * 2**20


def source_of(*paths, **settings):
    return Source(name="data", paths=tuple(map(str, paths)), **settings)


def tasks_of(source, unit_size=UNIT):
    return readers.plan_tasks(readers.list_files(source), source, unit_size)


def units(*paths, unit_size=UNIT, columns=None, **settings):
    source = source_of(*paths, **settings)
    columns = columns and frozenset(columns)
    return [
        unit for task in tasks_of(source, unit_size) for unit in readers.read_units(task, source, columns, unit_size)
    ]


def placed(*paths, **settings):
    """Each record after its line or row; a bad one as its cause and way out."""
    found = []
    for unit in units(*paths, **settings):
        for index, number, record in unit.records():
            place = unit.places[index]
            first = place.first or 1 + readers.lines_before(place.url, place.start)
            found.append(
                (first + number, f"{record.cause}. {record.way_out}" if isinstance(record, BadRecord) else record)
            )
    return found


def records(*paths, **settings):
    return [record for _, record in placed(*paths, **settings)]


def texts(*paths, **settings):
    return [record["text"] for record in records(*paths, **settings)]


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_table(path, table, rows=40):
    """In the form that the suffix names, `rows` to a group or batch."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=rows)
    else:
        with (pa.ipc.new_file if path.suffix == ".feather" else pa.ipc.new_stream)(path, table.schema) as writer:
            writer.write_table(table, rows)
    return path
