"""Query execution: `EngineClient`, and its in-process, subprocess and Dask transports."""
