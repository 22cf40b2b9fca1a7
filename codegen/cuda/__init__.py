"""From a `Plan` and the description of a GPU to CUDA source and launch geometry."""
