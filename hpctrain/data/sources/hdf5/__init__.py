"""HDF5 as a source, which includes netCDF-4, MATLAB 7.3 and openPMD."""
