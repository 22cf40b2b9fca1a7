"""The back end that compiles formulas to vector code for the host, through llvmlite."""
