"""Users' examples: in memory, in files, and under well-known names.

`locating.locate` finds their files, and `sources.load` makes a `federation.Federation`. To add

- a format of tables: list its suffix in `tables.folders.TABLES`, and return its cells from
  `tables.formats.read_cells`. Users, target, inputs and split then follow as for any table.
- a format of arrays or images: list its suffix in `array_files.OPTIONS`, and call its reader from
  `read_examples` there; `find_shards` finds such files in a folder. A reader ends in
  `Federation.from_arrays`, as `readers.read_npz` does.
- a named set in one of those formats: give its address and checksums in `named.PUBLISHED`, and
  its kind in `locating._named`.
"""
