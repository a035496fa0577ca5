"""DeepChem's models and data sets. Nothing here imports DeepChem."""
