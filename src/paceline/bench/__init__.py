"""The benchmarks behind `paceline bench`.

Each benchmark returns a `Report`. A contender is one of the configurations that a benchmark compares, a peer is another
server, a trial is one measurement, and a cell is one row of results. Many dataclasses here are written to JSON, so
their field names are part of the stored format.
"""
