"""Exchanges potentials with n2p2, RuNNer and LAMMPS, through their files."""
