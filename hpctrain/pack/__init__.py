"""Turns tables, arrays and HDF5 files into shards. `packer.pack` does the whole job."""
