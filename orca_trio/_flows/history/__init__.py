"""What a job keeps of its past, and where.

`folders` finds and locks a job's place on disk. `chronicle` turns records into the `entries` of its
history, `writer` appends those from a thread, and `trimming` keeps the file within its bound.
`tree` reads them back, as the stages, cycles and runs that the command line shows.
"""
