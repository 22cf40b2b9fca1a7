"""The CUDA headers, which hold every loop over pairs. The generated source includes and instantiates them."""
