"""Packs files of atoms and molecules into shards."""
