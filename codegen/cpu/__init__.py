"""From a `Plan` to LLVM vector code for a CPU. A vector's lanes are rows, and each column is broadcast."""
