"""Many files: inputs, stages, the journal and Dask."""
