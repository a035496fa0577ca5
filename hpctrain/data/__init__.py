"""HDF5 files as rows, for any number of ranks. Importing this loads neither torch nor MPI."""
